# For W&B's own search, not for `tokendrive sweep`. Set data.path below, then:
#   wandb sweep --project tokendrive wandb_agent.yml
#   wandb agent ENTITY/tokendrive/SWEEP_ID
# Each trial trains in a folder of its own under run.dir, and they share one tokenizer.
method: bayes
run_cap: 20
metric: {name: val/ade, goal: minimize}
parameters:
  trainer.lr: {distribution: log_uniform_values, min: 0.0003, max: 0.01}
  trainer.weight_decay: {values: [0.0, 0.05, 0.1]}
command:
  - tokendrive
  - train
  - compact_va/small
  - data.path=data/world
  - run.dir=runs/agent
  - run.shared_dir=runs/agent/shared
  - ${args_no_hyphens}
