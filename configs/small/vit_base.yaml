# CIFAR-100 in 10 tasks, on the paper's backbone.
dataset: uoft-cs/cifar100
label_column: fine_label
num_tasks: 10
class_order_seed: 1993
max_train_per_class: 20
max_eval_per_class: 10
base_model: google/vit-base-patch16-224-in21k
image_size: 224
layers_to_transform: [9, 10, 11]
num_train_epochs: 3
per_device_train_batch_size: 32
