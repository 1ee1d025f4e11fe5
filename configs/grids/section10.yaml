# The paper's section 10. It needs a GPU and the full data sets, and has only been run on stand-ins.
# A baseline has its published settings for CIFAR-100, and for ImageNet-R where they differ. CUB-200 and OmniBenchmark
# take CIFAR-100's. RanPAC's are known to us for ImageNet-R alone, and serve all four.
- configs: &all [../cifar100.yaml, ../cub200.yaml, ../imagenet_r.yaml, ../omnibenchmark.yaml]
  vary:
    method: [nhlora, nhlora_paper]
    base_model: &bases [timm/vit_base_patch16_224.augreg_in21k, timm/vit_base_patch16_224.augreg_in21k_ft_in1k]
    class_order_seed: &orders [1993, 1994, 1995]

- configs: *all
  set: {method_args.head: both}
  vary: {method: [simplecil, lora, joint], base_model: *bases, class_order_seed: *orders}

- configs: *all
  set: {method: ranpac, method_args.head: both, num_train_epochs: 10, learning_rate: 0.05,
        per_device_train_batch_size: 16, optim: sgd, optim_args: momentum=0.9}
  vary: &repeats {base_model: *bases, class_order_seed: *orders}

- configs: &others [../cifar100.yaml, ../cub200.yaml, ../omnibenchmark.yaml]
  set: {method: l2p, method_args: {head: both, prompt_scale: 1}, num_train_epochs: 5, learning_rate: 0.001875,
        per_device_train_batch_size: 16, lr_scheduler_type: constant}
  vary: *repeats
- configs: &renditions [../imagenet_r.yaml]
  set: {method: l2p, method_args: {head: both, prompt_scale: 1}, num_train_epochs: 10, learning_rate: 0.001875,
        per_device_train_batch_size: 32, lr_scheduler_type: constant}
  vary: *repeats

- configs: *others
  set: {method: coda_prompt, method_args.head: both, num_train_epochs: 20, learning_rate: 0.001,
        per_device_train_batch_size: 128}
  vary: *repeats
- configs: *renditions
  set: {method: coda_prompt, method_args.head: both, num_train_epochs: 50, learning_rate: 0.001,
        per_device_train_batch_size: 128}
  vary: *repeats

- configs: *others
  set: {method: cl_lora, method_args.head: both, num_train_epochs: 30, learning_rate: 0.03,
        per_device_train_batch_size: 64, optim: sgd, optim_args: momentum=0.9}
  vary: *repeats
- configs: *renditions
  set: {method: cl_lora, method_args: {head: both, r: 10}, num_train_epochs: 20, learning_rate: 0.05,
        per_device_train_batch_size: 32, optim: sgd, optim_args: momentum=0.9}
  vary: *repeats

- configs: [../cifar100.yaml]
  overlays:
    - ../ablations/no_planner.yaml
    - ../ablations/no_shared_core.yaml
    - ../ablations/no_dynamic_rank.yaml
    - ../ablations/no_new_slots.yaml
    - ../ablations/no_consolidation.yaml
    - ../ablations/no_router.yaml
    - ../ablations/novelty_only.yaml
    - ../ablations/conflict_only.yaml
  vary: {class_order_seed: *orders}
