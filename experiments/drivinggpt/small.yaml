# Learns on a CPU in minutes: 10 frames of 8 tokens for each camera.
model:
  kind: drivinggpt
  history: 2
  command: true
  learned_places: true
  mirror: false
  action_weight: 4
  scene_temperature: 0
  tokenizer: {size: [64, 32], stride: 16, codes: 512, channels: [24, 32, 64], blocks: [0, 0, 1], decay: 0.97}
  actions: {bins: 32, clip_percent: 0.1}
  backbone: {layers: 2, width: 64, heads: 2, ffn_width: 128}
stages: [tokenizer, tokens, planner]
data: {train_windows: grid}
tokenizer: {max_steps: 3000, batch_size: 8, lr: 3e-3, weight_decay: 0, log_every: 100, val_every: 1500, val_windows: 128}
trainer: {max_steps: 4000, batch_size: 16, lr: 4e-3, log_every: 100, val_every: 2000, val_windows: 128}
