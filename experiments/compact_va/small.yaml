# Learns on a CPU in minutes: 40 images of 8 tokens become 106.
model:
  kind: compact_va
  command: true
  encoder: {kind: conv, size: [64, 32], merge: 1, channels: 16}
  memory: {frame_dt: 0.25, steps: [4, 5, 11], ratios: [1, 4, 8], layers: 1}
  intent: {control_bins: 256, distance_weight: 1}
  backbone: {layers: 2, width: 64, heads: 4, ffn_width: 128}
  tokenizer: {levels: [7, 5], width: 64}
stages: [tokenizer, planner]
tokenizer: {max_steps: 800, batch_size: 32, lr: 5e-3, weight_decay: 0, log_every: 50, val_windows: 512}
trainer: {max_steps: 600, batch_size: 16, optimizer: muon, lr: 3e-3, val_every: 300, val_windows: 256}
