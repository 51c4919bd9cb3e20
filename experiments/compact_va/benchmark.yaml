# For all scenarios of the generated world, in open and closed loop: 40 images of 8 tokens become 106.
base: compact_va/small
model:
  history_turns: false
  encoder: {size: [128, 64], merge: 2, channels: 32}
data: {train_windows: grid, stride_s: 1.0}
stages: [tokenizer, encoder, tokens, planner]
encoder: {max_steps: 2000, batch_size: 64, optimizer: muon, lr: 5e-3, val_windows: 256, val_every: 1000, log_every: 50}
tokenizer: {batch_size: 64}
trainer: {max_steps: 2000, batch_size: 64, optimizer: muon, lr: 4e-3, warmup_steps: 100, val_every: 1000, val_windows: 512, compile: false}
