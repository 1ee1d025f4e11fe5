# Tiny-ImageNet: 10 tasks of 20 classes, as for Co2L. For LUMP's split, add --num_classes 100 --num_tasks 20.
dataset: zh-plus/tiny-imagenet
num_tasks: 10
class_order_seed: null
task_il: true
probes: [knn, linear]
