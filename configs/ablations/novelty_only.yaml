# High novelty opens a slot, and low novelty reuses one.
method_args:
  policy: novelty_only
