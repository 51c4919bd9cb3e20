# Learns on a CPU in minutes: 10 rasters of 36 by 48 m, each in 12 tokens.
model:
  kind: dap
  history: 2
  action_weight: 8
  scene_temperature: 0
  tokenizer: {size: [24, 32], cell_m: 1.5, behind_m: 9, stride: 8, codes: 256, channels: [32, 48], blocks: [0, 1], decay: 0.95}
  actions: {curvature_bins: 21, acceleration_bins: 15}
  backbone: {layers: 2, width: 64, heads: 2, ffn_width: 64, experts: 4, active_experts: 1}
stages: [tokenizer, tokens, planner, finetune]
data: {train_windows: grid}
tokenizer: {max_steps: 1500, batch_size: 8, lr: 3e-3, weight_decay: 0, log_every: 100, val_every: 1500, val_windows: 128}
trainer: {max_steps: 2500, batch_size: 16, lr: 4e-3, log_every: 100, val_every: 1250, val_windows: 128}
finetune: {max_steps: 200, batch_size: 16, lr: 1e-3, warmup_steps: 20, val_windows: 128}
