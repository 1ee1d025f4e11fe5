# The same seven classes in four domains. The Hub's copy has no test split: add --validation_fraction 0.2.
dataset: flwrlabs/pacs
label_column: label
task_column: domain
task_order: [photo, art_painting, cartoon, sketch]
base_model: facebook/dinov2-small
image_size: 84
layers_to_transform: [6, 7, 8, 9, 10, 11]
num_train_epochs: 3
per_device_train_batch_size: 32
