# Two cells that share one tokenizer. It shows that a sweep runs, and nothing about the models.
base: compact_va/smoke
grid:
  model.variant: [short, discrete]
eval: {max_windows: 16}
