"""Turning a run into a folder that loads anywhere."""

from dataclasses import asdict
from pathlib import Path

from tokendrive.config import require
from tokendrive.experiment import load_experiment
from tokendrive.policy.storage import CONFIG, WEIGHTS, find_policy, save_policy
from tokendrive.train import run_folder
from tokendrive.train.checkpoint import load_checkpoint
from tokendrive.train.stages import build_model
from tokendrive_data.files import write_bytes


def export(run: Path, out: Path, checkpoint: str | None = None) -> None:
    """The run's final policy, or its planner's `best` or `latest` checkpoint."""
    require(not out.exists() or (out.is_dir() and not any(out.iterdir())), f"{out} exists. Name a new folder.")
    if checkpoint is None:
        policy = find_policy(run)
        for name in (WEIGHTS, CONFIG):
            write_bytes(out / name, (policy / name).read_bytes())
        return
    file = run / "checkpoints" / "planner" / f"{checkpoint}.ckpt"
    require(file.exists(), f"there is no {file}. A run has a best checkpoint only once it has been validated.")
    config, state = load_experiment(run / run_folder.CONFIG), load_checkpoint(file)
    model = build_model(config, tuple(state["cameras"]))
    model.load_state_dict(state["model"])
    save_policy(out, model, config.data, asdict(config.provenance) | {"steps": {"planner": state["step"]}})
