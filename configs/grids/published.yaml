# The published protocols of docs/results.md, as cut to fit two cores.
- configs: [../cub200_dinov2.yaml]
  set:
    effort: head
    augmentation: null
    layers_to_transform: &last_six [6, 7, 8, 9, 10, 11]
    bf16_base: true
    eval_every_tasks: 10
- configs: [../cub200_dinov2.yaml]
  set: {num_train_epochs: 1, layers_to_transform: *last_six, bf16_base: true, eval_every_tasks: 10}
- configs: &cifar100 [../cifar100.yaml]
  set: {method: simplecil, augmentation: null, bf16_base: true, eval_every_tasks: 10}
- configs: *cifar100
  set: {effort: head, augmentation: null, layers_to_transform: [9, 10, 11], bf16_base: true, eval_every_tasks: 10}
  vary: {max_train_per_class: [500, 100]}
- configs: *cifar100
  set:
    max_train_per_class: 100
    num_train_epochs: 1
    per_device_train_batch_size: 16
    augmentation: null
    layers_to_transform: *last_six
    bf16_base: true
    eval_every_tasks: 10
- configs: &cub200 [../cub200.yaml]
  set: {method: simplecil, augmentation: null, bf16_base: true, eval_every_tasks: 20}
- configs: *cub200
  set: {effort: head, augmentation: null, layers_to_transform: [9, 10, 11], bf16_base: true, eval_every_tasks: 20}
- configs: *cub200
  set:
    num_train_epochs: 1
    per_device_train_batch_size: 16
    augmentation: null
    layers_to_transform: *last_six
    bf16_base: true
    eval_every_tasks: 20
