# dap/small behind the memory and intent token of compact_va/small, which read the cameras.
base: dap/small
model:
  long_memory: true
  encoder: {kind: conv, size: [64, 32], merge: 1, channels: 16}
  memory: {frame_dt: 0.25, steps: [4, 5, 11], ratios: [1, 4, 8], layers: 1}
  intent: {control_bins: 256, distance_weight: 1}
data: {train_windows: marks}
trainer: {max_steps: 1500, lr: 1e-3, val_every: 500}
