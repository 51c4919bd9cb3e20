# For all scenarios of the generated world, in open and closed loop. Generate its data with mistakes=true.
base: compact_va/small
model:
  history_steps: 1
  history_turns: false
  discount: 0.8
  encoder: {size: [128, 64], merge: 2, channels: 32}
  intent: {distance_weight: 0.1}
stages: [tokenizer, encoder, tokens, planner]
tokenizer: {batch_size: 64}
encoder: {max_steps: 2000, batch_size: 64, optimizer: muon, lr: 5e-3, log_every: 50, val_windows: 256}
trainer: {max_steps: 2000, batch_size: 32, lr: 4e-3, warmup_steps: 100, val_every: 1000, compile: false}
