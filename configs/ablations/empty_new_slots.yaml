# Departure 4 off: a new slot starts at zero.
method_args:
  train_tasks: all
  copy_nearest_slot: false
