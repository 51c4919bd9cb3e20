"""`presets`: each paper preset through `tokendrive train` on a GPU, with the figures that the run itself logs."""

import gc
import json
import statistics
import tempfile
from pathlib import Path

import torch

from tokendrive.experiment import load_experiment
from tokendrive.train.stages import train
from tokendrive_data.progress import say
from tokendrive_data.world import WorldOptions, generate

# The planner's work is the preset's own. Random DINOv2 weights and bare scene tokenizers only save the wait for it.
PRESETS = {
    "drivinggpt/paper": ["model.tokenizer.perceptual_weight=0", "model.tokenizer.blocks=[0,0,0,0]"],
    "compact_va/paper": ["model.encoder.weights=random"],
    "dap/paper": ["model.tokenizer.blocks=[0,0,0]", "stages=[tokenizer,tokens,planner]"],
}
BRIEF = ["tokenizer.max_steps=2", "tokenizer.batch_size=4", "trainer.max_steps=24", "trainer.log_every=4"]
QUIET = ["trainer.compile=true", "data.split=all", "data.train_windows=grid", "wandb.mode=disabled"]


def presets(device, bf16):
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        generate(Path(folder, "data"), WorldOptions(clips=16, width=448, height=280))
        for name, more in PRESETS.items():
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
            run = train(
                load_experiment(name, [*BRIEF, *QUIET, *more, f"data.path={folder}/data", f"run.dir={folder}/{name}"])
            )
            rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
            steady = [row for row in rows if row["stage"] == "planner" and row["step"] > 8 and "train/loss" in row]
            speeds = [key for key in steady[0] if key.startswith("speed/")]
            figures[name] = {key[6:]: statistics.median(row[key] for row in steady) for key in speeds}
            say(f"{name}: {figures[name]}")
    return figures
