# Nothing is merged or pruned.
method_args:
  train_tasks: all
  consolidation: false
