# Slots alone.
method_args:
  shared_rank: 0
