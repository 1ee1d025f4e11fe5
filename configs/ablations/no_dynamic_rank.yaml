# Every slot has rank r, and keeps it.
method_args:
  dynamic_rank: false
