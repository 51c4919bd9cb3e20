"""Training: the stages of an experiment, their LightningModule, and what a run keeps."""
