# High conflict opens a slot, and low conflict reuses one.
method_args:
  policy: conflict_only
