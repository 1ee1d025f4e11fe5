# No image is cropped or rotated, in training or for the head's covariance.
method_args:
  augment: false
