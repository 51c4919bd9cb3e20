# Runs every part in seconds, on any dataset with a camera. It learns nothing useful.
base: drivinggpt/small
model:
  mirror: true
  backbone: {layers: 1, width: 32, ffn_width: 64}
data: {train_windows: marks}
tokenizer: {max_steps: 10, warmup_steps: 2, log_every: 5, val_windows: 16}
trainer: {max_steps: 10, batch_size: 8, warmup_steps: 2, log_every: 5, val_windows: 16}
