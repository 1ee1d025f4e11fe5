# The first 40 classes of GTSRB's order, in 5 tasks.
dataset: tanganke/gtsrb
num_classes: 40
num_tasks: 5
class_order_seed: 1993
max_train_per_class: 50
max_eval_per_class: 30
base_model: facebook/dinov2-small
image_size: 84
layers_to_transform: [6, 7, 8, 9, 10, 11]
num_train_epochs: 3
per_device_train_batch_size: 32
