# CIFAR-10: 5 tasks of 2 classes, in their own order.
dataset: uoft-cs/cifar10
num_tasks: 5
class_order_seed: null
task_il: true
probes: [knn, linear]
