# CUB-200-2011 in 20 tasks.
dataset: bentrevett/caltech-ucsd-birds-200-2011
label_column: label
num_tasks: 20
class_order_seed: 1993
max_train_per_class: 16
max_eval_per_class: 8
base_model: facebook/dinov2-small
image_size: 126
layers_to_transform: [6, 7, 8, 9, 10, 11]
num_train_epochs: 3
per_device_train_batch_size: 32
