# Six tasks from five domains. It is not on the Hub: pass --dataset, built as docs/results.md says.
dataset: mixed
task_column: task
label_column: label
base_model: facebook/dinov2-small
image_size: 84
layers_to_transform: [6, 7, 8, 9, 10, 11]
num_train_epochs: 3
per_device_train_batch_size: 32
