# ImageNet-100: 5 tasks of 20 classes, in PILOT's order. For the data-incremental stream, add --same_classes shares.
dataset: clane9/imagenet-100
num_tasks: 5
probes: [knn, linear]
