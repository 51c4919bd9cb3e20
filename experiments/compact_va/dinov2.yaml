# The small planner on frozen, pretrained DINOv2 features, at a size that a CPU can afford and that suits KITTI's frames.
base: compact_va/small
model:
  encoder: {kind: dinov2-small, size: [168, 56], merge: 2}
  memory: {ratios: [1, 4, 12]}
trainer: {max_steps: 1500, optimizer: adamw, lr: 1e-3, val_every: 500}
