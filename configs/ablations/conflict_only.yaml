# High conflict opens a slot, and low conflict reuses one.
method_args:
  train_tasks: all
  policy: conflict_only
