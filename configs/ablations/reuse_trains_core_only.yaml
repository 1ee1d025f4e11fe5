# The paper's reuse_shared, under which no slot trains.
method_args:
  train_tasks: all
  reuse_trains_slot: false
