# Departure 7 off: the core trains on every task.
method_args:
  train_tasks: all
  protect_shared_core: false
