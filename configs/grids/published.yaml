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
