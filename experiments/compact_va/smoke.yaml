# Runs every part in seconds, on any dataset with a camera. It learns nothing useful.
base: compact_va/small
model:
  backbone: {layers: 1, width: 32, heads: 2, ffn_width: 64}
tokenizer: {max_steps: 10, batch_size: 8, warmup_steps: 2, log_every: 5, val_windows: 16}
trainer: {max_steps: 10, batch_size: 8, optimizer: adamw, lr: 1e-3, warmup_steps: 2, log_every: 5, val_windows: 16}
