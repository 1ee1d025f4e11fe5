# Grocery Store: near-identical products.
# Pass --dataset, built as docs/results.md says.
dataset: grocery
num_tasks: 5
class_order_seed: 1993
max_train_per_class: 20
max_eval_per_class: 15
base_model: facebook/dinov2-small
image_size: 224
