# The planner, with no margin, a fixed and lightly shrunk head, no merging by domain, and no floor under damping.
method_args:
  train_tasks: all
  shrinkage: 0.3
  prefix_gain: 1
  margin: 0
  merge_same_domain: false
  damping_images: 1
