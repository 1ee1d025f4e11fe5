# The comparisons and ablations of docs/results.md. Add `seed: [42, 43, 44]` under `vary` for more seeds.
- configs: [../small/cifar50.yaml, ../small/mixed.yaml, ../small/signs.yaml]
  vary: {method: [nhlora, nhlora_paper]}
- configs: [../small/cifar50.yaml, ../small/mixed.yaml]
  set: &both {method_args.head: both}
  vary: {method: [simplecil, ranpac, l2p, coda_prompt, cl_lora, lora, joint]}
- configs: [../small/cifar100.yaml, ../small/cub200.yaml]
  vary: {method: [nhlora]}
- configs: [../small/cifar100.yaml, ../small/signs.yaml, ../small/cub200.yaml]
  set: *both
  vary: {method: [simplecil, ranpac, joint]}
- configs: [../small/mixed.yaml]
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
