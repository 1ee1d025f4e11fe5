# Every image uses all slots, in equal shares.
method_args:
  router: none
