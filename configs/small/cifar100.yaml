# CIFAR-100 in 10 tasks.
dataset: uoft-cs/cifar100
label_column: fine_label
num_tasks: 10
class_order_seed: 1993
max_train_per_class: 30
max_eval_per_class: 15
base_model: facebook/dinov2-small
image_size: 84
layers_to_transform: [6, 7, 8, 9, 10, 11]
num_train_epochs: 3
per_device_train_batch_size: 32
