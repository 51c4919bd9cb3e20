model:
  kind: compact_va
  variant: discrete
  command: true
  history_steps: 4
  history_turns: true
  encoder:
    kind: conv
    size: [32, 16]
    merge: 1
    channels: 2
    weights: auto
    frozen: true
    cache_mb: 1024
  memory:
    frame_dt: 0.25
    steps: [4, 5, 11]
    ratios: [1, 2, 2]
    motion_steps: 2
    layers: 1
  intent: {codes: 20, width: 4, control_bins: 16, kl_weight: 0.05, commit_weight: 0.05, aux_weight: 1.0, distance_weight: 1.0}
  backbone: {layers: 1, width: 8, heads: 2, kv_heads: 0, ffn_width: 8, rope_base: 10000.0, dropout: 0.0, experts: 0, active_experts: 2}
  tokenizer:
    dt: 0.1
    steps: 16
    chunks: 2
    levels: [7, 5]
    width: 8
stages: [tokenizer, planner]
seed: 0
data:
  path: dataset
  split: train
  cameras: 2
  scenarios: []
  history_s: 1.0
  stride_s: 0.5
  train_windows: marks
  eval_windows: marks
  stop_and_go: false
  command: route
  reader: index
  shuffle_shards: 16
  workers: auto
tokenizer:
  max_steps: 3
  batch_size: 8
  micro_batch: 0
  lr: 0.005
  warmup_steps: 2
  final_lr_share: 0.03
  weight_decay: 0.0
  betas: [0.9, 0.95]
  clip_norm: 1.0
  log_every: 5
  val_every: 1000
  val_windows: 16
  checkpoint_every: 500
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  precision: 32-true
  max_steps: 3
  batch_size: 8
  micro_batch: 0
  lr: 0.001
  warmup_steps: 2
  final_lr_share: 0.03
  weight_decay: 0.05
  betas: [0.9, 0.95]
  clip_norm: 1.0
  log_every: 5
  val_every: 500
  val_windows: 16
  checkpoint_every: 500
  compile: auto
  activation_checkpointing: false
finetune:
  max_steps: 1000
  batch_size: 32
  micro_batch: 0
  lr: 0.001
  warmup_steps: 50
  final_lr_share: 0.03
  weight_decay: 0.05
  betas: [0.9, 0.95]
  clip_norm: 1.0
  log_every: 20
  val_every: 1000
  val_windows: 0
  checkpoint_every: 500
sampling: {samples: 6, temperature: 0.6, top_k: 0, top_p: 0.98, post_tuning: true}
metrics: {stopped_mps: 0.5, moving_mps: 1.0, min_stop_s: 0.5, tolerance_s: 1.0, scene: true}
run: {dir: compact_va, shared_dir: ''}
wandb: {mode: disabled, project: tokendrive, entity: '', group: '', name: ''}
provenance: {version: 0.1.0, commit: 4346f636c09c215c4ce1f9715e3e8351183a890d-dirty, data_hash: 98293dbef587eb5b}
