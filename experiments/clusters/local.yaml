# This machine, in the foreground. A sweep runs `parallel` runs at once, each on its own GPUs.
scheduler: local
parallel: 1
