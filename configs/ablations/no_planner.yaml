# Every task opens a slot of rank r in every block.
method_args:
  policy: always_open
  dynamic_rank: false
