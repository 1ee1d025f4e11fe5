# The paper's reuse_shared, under which no slot trains.
method_args:
  reuse_trains_slot: false
