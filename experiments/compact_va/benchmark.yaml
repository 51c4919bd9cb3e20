# For all scenarios of the generated world, in open and closed loop: 40 images of 32 tokens become 340. Minutes on a GPU.
base: compact_va/small
model:
  history_turns: false
  encoder: {size: [128, 64], channels: 32}
  memory: {ratios: [1, 8, 16]}
  backbone: {layers: 3, width: 128, heads: 4, ffn_width: 256}
  tokenizer: {width: 128}
data: {train_windows: grid, stride_s: 1.5}
tokenizer: {max_steps: 700, batch_size: 64}
trainer: {max_steps: 2000, batch_size: 64, warmup_steps: 100, val_every: 1000, val_windows: 512, compile: false}
