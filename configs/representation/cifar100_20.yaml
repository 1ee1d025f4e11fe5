# CIFAR-100: 20 tasks of 5 classes, in their own order, as for LUMP.
dataset: uoft-cs/cifar100
label_column: fine_label
num_tasks: 20
class_order_seed: null
task_il: true
probes: [knn, linear]
