"""Jobs and sweeps, here or on a Slurm cluster, and the W&B workspace that shows them."""
