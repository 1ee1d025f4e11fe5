# No augmented view joins the head's covariance.
method_args:
  covariance_views: 0
