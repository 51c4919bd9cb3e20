"""Checkpoints: plain tensors and numbers, written atomically and read without an unrestricted pickle."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch

from tokendrive_data.errors import UserError, require_format
from tokendrive_data.files import atomic_write

FORMAT_VERSION = 1
LATEST, BEST = "latest.ckpt", "best.ckpt"


def save_checkpoint(path: Path, **state: Any) -> None:
    buffer = io.BytesIO()  # torch.save would hide why a write failed
    torch.save({"format_version": FORMAT_VERSION, **state}, buffer)
    with atomic_write(path) as file:
        file.write(buffer.getbuffer())


def load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        state = torch.load(path, "cpu", weights_only=True)
        version = state["format_version"]
    except (OSError, RuntimeError, EOFError, KeyError, pickle.UnpicklingError) as error:
        raise UserError(f"cannot read checkpoint {path}: {str(error).partition('. ')[0] or 'it is empty'}") from None
    require_format(path, "checkpoint", version, FORMAT_VERSION)
    return state
