# The runs of docs/results.md.
- configs: &three [../small/cifar50.yaml, ../small/mixed.yaml, ../small/signs.yaml]
  set: &fast {bf16_base: true, method_args.train_tasks: all}
  vary: {seed: &seeds [42, 43, 44]}
- configs: &others [../small/cifar100.yaml, ../small/cub200.yaml, ../small/vit_base.yaml]
  set: {bf16_base: true}
  vary: {method_args.train_tasks: [all, first]}
- configs: *three
  set: {bf16_base: true, method_args.train_tasks: first}
- configs: *three
  set: &both {bf16_base: true, method_args.head: both}
  vary: {method: [joint], seed: *seeds}
- configs: [../small/cifar100.yaml, ../small/cub200.yaml]
  set: *both
  vary: {method: [joint]}
- configs: *three
  set: *both
  vary: {method: [simplecil, ranpac]}
- configs: *others
  set: *both
  vary: {method: [simplecil, ranpac]}
- configs: &two [../small/cifar50.yaml, ../small/mixed.yaml]
  set: *both
  vary: {method: [l2p, coda_prompt, cl_lora, lora]}
- configs: *three
  set: *fast
  vary: {method: [nhlora_paper]}

# Growth, and a long stream.
- configs: *two
  set: *fast
  vary: {method_args.policy: [always_open, never_open]}
- configs: [../small/cifar50.yaml]
  set: {bf16_base: true, method_args: {policy: always_open, consolidation: false}}
- configs: [../small/mixed.yaml]
  set: {bf16_base: true, method_args.max_slots: 3, method_args.train_tasks: all}
- configs: [../small/cifar100.yaml]
  set: {bf16_base: true, num_tasks: 50, eval_every_tasks: 10, method_args.train_tasks: all}

# Features.
- configs: [../small/cifar50.yaml]
  set: &probed {bf16_base: true, method_args.head: both, probes: [knn, linear]}
  vary: {method: [ssl_finetune, der, si, pnn, lump, cassle, co2l]}
- configs: [../small/pacs.yaml]
  set: *probed
  vary: {method: [simplecil, lora, cassle, joint]}
- configs: [../small/cifar50.yaml, ../small/pacs.yaml]
  set: {bf16_base: true, probes: [knn, linear], method_args.train_tasks: all}

# The ablations, with the plain options.
- configs: [../small/mixed.yaml]
  set: &plain
    method_args:
      {train_tasks: all, shrinkage: 0.3, prefix_gain: 1, margin: 0, merge_same_domain: false, damping_images: 1}
- configs: [../small/mixed.yaml]
  set: *plain
  overlays:
    - ../ablations/conflict_only.yaml
    - ../ablations/empty_new_slots.yaml
    - ../ablations/global_loss.yaml
    - ../ablations/learnt_head.yaml
    - ../ablations/learnt_router.yaml
    - ../ablations/no_consolidation.yaml
    - ../ablations/no_damping.yaml
    - ../ablations/no_drift_compensation.yaml
    - ../ablations/no_dynamic_rank.yaml
    - ../ablations/no_new_slots.yaml
    - ../ablations/no_planner.yaml
    - ../ablations/no_prefix_features.yaml
    - ../ablations/no_router.yaml
    - ../ablations/no_shared_core.yaml
    - ../ablations/novelty_only.yaml
    - ../ablations/reuse_trains_core_only.yaml
    - ../ablations/unprotected_core.yaml
