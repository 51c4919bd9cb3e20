# The published layout: 40 images of 160 tokens become 1,424. The paper gives no sizes or optimiser, so those are ours.
model:
  kind: compact_va
  encoder: {kind: dinov2-small, size: [448, 280], merge: 2, frozen: true}
  memory: {frame_dt: 0.25, steps: [4, 5, 11], ratios: [1, 16, 80]}
  backbone: {layers: 12, width: 768, heads: 12, ffn_width: 2048}
stages: [tokenizer, planner]
data: {cameras: 2, history_s: 4.75}
tokenizer: {max_steps: 20000, batch_size: 512, lr: 2e-3, weight_decay: 0, val_every: 5000, val_windows: 20000}
trainer:
  max_steps: 100000
  batch_size: 64
  micro_batch: 8
  lr: 3e-4
  warmup_steps: 1000
  val_every: 2000
  val_windows: 2000
  checkpoint_every: 1000
