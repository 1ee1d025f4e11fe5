# Departure 6 off: stored statistics never move.
method_args:
  train_tasks: all
  drift_compensation: false
