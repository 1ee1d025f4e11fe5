# The paper's CIFAR-100: 10 tasks of 10 classes.
dataset: uoft-cs/cifar100
label_column: fine_label
num_tasks: 10
class_order_seed: 1993
base_model: timm/vit_base_patch16_224.augreg_in21k
image_size: 224
preprocessing: pilot
augmentation: crop_flip
num_train_epochs: 5
per_device_train_batch_size: 32
