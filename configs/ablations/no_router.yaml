# Every image uses all slots, in equal shares.
method_args:
  train_tasks: all
  router: none
