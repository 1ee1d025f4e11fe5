# Every task opens a slot of rank r in every block.
method_args:
  train_tasks: all
  policy: always_open
  dynamic_rank: false
