# CUB-200-2011's official split in 10 tasks of 20 classes, with DINOv2-B and its own preprocessing.
dataset: bentrevett/caltech-ucsd-birds-200-2011
label_column: label
num_tasks: 10
class_order_seed: 1993
base_model: facebook/dinov2-base
image_size: 224
preprocessing: centre
