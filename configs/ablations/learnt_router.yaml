# Departure 3 off: the paper's query and keys.
method_args:
  train_tasks: all
  router: learnt
  router_temperature: 0.1
