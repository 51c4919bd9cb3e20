# The paper gives a size of 120M to 160M parameters. The shapes and schedules that make it up are ours.
model:
  kind: dap
  dt: 0.5
  history: 4
  steps: 8
  tokenizer: {size: [128, 128], cell_m: 0.5, stride: 8, codes: 1024, channels: [64, 128, 256], blocks: [1, 2, 2]}
  actions: {curvature_bins: 64, acceleration_bins: 64}
  backbone: {layers: 12, width: 512, heads: 8, ffn_width: 768, experts: 8, active_experts: 2}
stages: [tokenizer, tokens, planner, finetune]
data: {history_s: 2}
tokenizer: {max_steps: 30000, batch_size: 32, micro_batch: 16, lr: 5e-4, warmup_steps: 500, val_every: 5000, val_windows: 512}
trainer:
  max_steps: 100000
  batch_size: 32
  micro_batch: 8
  lr: 3e-4
  warmup_steps: 1000
  val_every: 5000
  val_windows: 256
  checkpoint_every: 1000
finetune: {max_steps: 5000, batch_size: 32, micro_batch: 2, lr: 3e-5, warmup_steps: 200, val_every: 1000, val_windows: 256}
