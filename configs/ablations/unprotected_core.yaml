# Departure 7 off: the core trains on every task.
method_args:
  protect_shared_core: false
