# One slot a block, which may gain ranks.
method_args:
  policy: never_open
