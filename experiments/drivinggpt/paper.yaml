# The published NAVSIM setting: 12 frames of 579 tokens, a vocabulary of 16,768 and LlamaGen's GPT-B.
# The paper uses LlamaGen's pretrained tokenizer. Ours has its stride and codebook, and trains on your data.
model:
  kind: drivinggpt
  dt: 0.5
  history: 4
  steps: 8
  tokenizer: {size: [512, 288], stride: 16, codes: 16384, perceptual_weight: 0.1}
  actions: {bins: 128, clip_percent: 1}
  backbone: {layers: 12, width: 768, heads: 12, ffn_width: 2048, dropout: 0.1}
stages: [tokenizer, tokens, planner]
data: {cameras: 1, history_s: 1.5}
tokenizer: {max_steps: 100000, batch_size: 16, micro_batch: 4, lr: 2e-4, warmup_steps: 1000, val_every: 5000, val_windows: 512}
trainer:
  max_steps: 100000
  batch_size: 16
  micro_batch: 8
  lr: 1e-4
  warmup_steps: 1000
  val_every: 5000
  val_windows: 64
  checkpoint_every: 1000
