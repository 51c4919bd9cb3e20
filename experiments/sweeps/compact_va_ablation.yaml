# The six variants of COMPACT-VA's Table I, sized for the generated world, and last the paper's own loss without ours.
# sweep.base=compact_va/paper runs the published size. On real data, add drive.scenes=0.
base: compact_va/benchmark
cells:
  - {model.variant: short, seeds: [0, 1, 2]}
  - {model.variant: sparse}
  - {model.variant: dense}
  - {model.variant: compressed, seeds: [0, 1, 2]}
  - {model.variant: discrete, seeds: [0, 1, 2]}
  - {model.variant: continuous}
  - {model.variant: discrete, model.intent.aux_weight: 0, model.intent.distance_weight: 0}
seeds: [0]
eval: {metrics.scene: false, trainer.batch_size: 64}
drive: {scenes: 160, videos: 0}
groups:
  memory: [four_way_stop, hidden_cross_traffic, unprotected_turn]
  ordinary: [ordinary]
metrics: [twin_accuracy, decision_success_rate, stop_success_rate, roll_through_rate, min_ade_6, drive_success]
