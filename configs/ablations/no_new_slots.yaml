# One slot a block, which may gain ranks.
method_args:
  train_tasks: all
  policy: never_open
