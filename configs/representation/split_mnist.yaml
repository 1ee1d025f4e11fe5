# Split MNIST: 5 tasks of 2 digits, in their own order.
# A mirrored digit is another shape: give a two-view method --method_args.flip false.
dataset: ylecun/mnist
num_tasks: 5
class_order_seed: null
image_size: 56
task_il: true
probes: [knn, linear]
