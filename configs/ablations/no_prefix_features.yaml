# Departure 8 off: the head reads the class token alone.
method_args:
  train_tasks: all
  prefix_features: false
