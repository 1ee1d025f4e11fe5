# Rotated MNIST, Domain-IL: all digits in each of 20 tasks, turned by a seeded angle of up to 180 degrees.
# A mirrored digit is another shape: give a two-view method --method_args.flip false.
dataset: ylecun/mnist
same_classes: rotations
num_tasks: 20
image_size: 56
probes: [knn, linear]
