# High novelty opens a slot, and low novelty reuses one.
method_args:
  train_tasks: all
  policy: novelty_only
