# Each part of the default, switched off in turn.
- configs: &protocols [../small/cifar50.yaml, ../small/signs.yaml]
  vary: {effort: [auto, head]}

- configs: *protocols
  overlays:
    - ../ablations/global_loss.yaml
    - ../ablations/no_margin.yaml
    - ../ablations/no_augmentation.yaml
    - ../ablations/no_retention.yaml
    - ../ablations/no_damping.yaml
    - ../ablations/no_drift_compensation.yaml
    - ../ablations/no_prefix_features.yaml
    - ../ablations/no_query_slots.yaml
    - ../ablations/no_views.yaml
    - ../ablations/no_consolidation.yaml
    - ../ablations/empty_new_slots.yaml
    - ../ablations/one_slot.yaml
    - ../ablations/paper_planner.yaml
