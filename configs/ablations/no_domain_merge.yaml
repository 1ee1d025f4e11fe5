# Departure 9 off: slots merge only by the paper's rules.
method_args:
  train_tasks: all
  merge_same_domain: false
