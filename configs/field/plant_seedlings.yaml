# Plant Seedlings: fine-grained, on a busy background.
# Pass --dataset, built as docs/results.md says.
dataset: plant_seedlings
num_tasks: 4
class_order_seed: 1993
max_train_per_class: 50
max_eval_per_class: 30
base_model: facebook/dinov2-small
image_size: 224
