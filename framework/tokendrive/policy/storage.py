"""The policy folder: `config.json`, and `model.safetensors` with the tokenizers inside."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from tokendrive.models import Planner, planner_class
from tokendrive.settings import merge
from tokendrive_data.errors import UserError
from tokendrive_data.files import read_versioned, write_bytes
from tokendrive_data.options import DataOptions

FORMAT_VERSION = 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"


def save_policy(folder: Path, model: Planner, data: DataOptions, about: dict[str, Any]) -> None:
    weights = {name: tensor.detach().cpu().contiguous() for name, tensor in model.state_dict().items()}
    config = {"model": asdict(model.config), "cameras": model.spec.cameras, "data": asdict(data), "about": about}
    write_bytes(folder / WEIGHTS, save(weights))
    write_bytes(folder / CONFIG, json.dumps({"format_version": FORMAT_VERSION, **config}, indent=2).encode())


def find_policy(path: Path) -> Path:
    for folder in (path / "policy", path):
        if (folder / CONFIG).is_file():
            return folder
    if (path / "config.yaml").is_file():
        raise UserError(f"{path} has not finished training. Resume it, or `tokendrive export` its latest checkpoint.")
    raise UserError(f"{path} is neither a run nor an exported policy")


def read_config(folder: Path) -> dict[str, Any]:
    config = read_versioned(folder / CONFIG, "policy", FORMAT_VERSION, "Export the policy again.")
    return config | {"data": merge(DataOptions, (str(folder / CONFIG), config["data"]))}


def load_model(folder: Path, config: dict[str, Any]) -> Planner:
    kind = planner_class(config["model"]["kind"])
    with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
        model = kind(merge(kind.Config, (str(folder / CONFIG), config["model"])), tuple(config["cameras"]))
    try:
        model.load_state_dict(load_file(folder / WEIGHTS))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise UserError(f"cannot load {folder / WEIGHTS}: {' '.join(str(error).split())[:300]}") from None
    return model.eval().requires_grad_(False)
