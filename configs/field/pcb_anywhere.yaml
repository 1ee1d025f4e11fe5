# Larger crops of DeepPCB, with the defect anywhere in them.
# Pass --dataset, built as docs/results.md says.
dataset: pcb_anywhere
num_tasks: 3
class_order_seed: 1993
max_train_per_class: 60
max_eval_per_class: 30
base_model: facebook/dinov2-small
image_size: 224
