# The six variants of COMPACT-VA's Table I, at the small size. sweep.base=compact_va/paper runs the published one.
base: compact_va/small
cells:
  - {model.variant: short, seeds: [0, 1, 2]}
  - {model.variant: sparse}
  - {model.variant: dense}
  - {model.variant: compressed, seeds: [0, 1, 2]}
  - {model.variant: discrete, seeds: [0, 1, 2]}
  - {model.variant: continuous}
seeds: [0]
metrics: [ade, stop_success_rate, go_success_rate, decision_success_rate, roll_through_rate, twin_accuracy]
