# The paper's ImageNet-R: 10 tasks of 20 classes. The Hub has one split, of which a seeded fifth is held out.
# For PILOT's split, pass its folder as --dataset, with --label_column label --validation_fraction null.
dataset: axiong/imagenet-r
label_column: wnid
validation_fraction: 0.2
num_tasks: 10
class_order_seed: 1993
base_model: timm/vit_base_patch16_224.augreg_in21k
image_size: 224
preprocessing: pilot
augmentation: crop_flip
num_train_epochs: 5
per_device_train_batch_size: 32
