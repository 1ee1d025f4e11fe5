# CIFAR-100: 5 tasks of 20 classes, as for CaSSLe, but in PILOT's order.
dataset: uoft-cs/cifar100
label_column: fine_label
num_tasks: 5
task_il: true
probes: [knn, linear]
