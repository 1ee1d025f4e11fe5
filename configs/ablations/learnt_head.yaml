# Departure 2 off: the paper's head, which reads the class token alone.
method_args:
  train_tasks: all
  head: learnt
