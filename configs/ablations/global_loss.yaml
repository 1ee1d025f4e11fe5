# Departure 1 off: cross-entropy over all classes.
method_args:
  train_tasks: all
  task_local_loss: false
