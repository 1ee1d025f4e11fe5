# Slots alone.
method_args:
  train_tasks: all
  shared_rank: 0
