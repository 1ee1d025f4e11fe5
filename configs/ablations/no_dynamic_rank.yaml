# Every slot has rank r, and keeps it.
method_args:
  train_tasks: all
  dynamic_rank: false
