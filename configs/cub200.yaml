# The paper's CUB-200-2011: 20 tasks of 10 classes. The Hub has the official split, 5,994 / 5,794.
# PILOT's is 9,430 / 2,358: for that, pass its folder as --dataset.
dataset: bentrevett/caltech-ucsd-birds-200-2011
label_column: label
num_tasks: 20
class_order_seed: 1993
base_model: timm/vit_base_patch16_224.augreg_in21k
image_size: 224
preprocessing: pilot
augmentation: crop_flip
num_train_epochs: 5
per_device_train_batch_size: 32
