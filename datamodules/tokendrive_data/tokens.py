"""Token shards: beside each shard of clips, the tokens of every scene that its windows read, each scene once."""

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from tokendrive_data.clip import Clip, last_at
from tokendrive_data.errors import UserError
from tokendrive_data.files import write_bytes
from tokendrive_data.window import Window, WindowSpec

FORMAT_VERSION = 1


@dataclass(frozen=True)
class TokenShards:
    """Each file holds sorted `keys` [scenes], and `tokens` [scenes, ...]: uint16 codes, or float16 embeddings."""

    folder: Path
    stamp: str  # the hash of the tokenizer and of the windows
    scenes: WindowSpec  # the frames or the BEV that the tokens stand for
    keeps_frames: bool  # whether the model reads the past frames as pixels too

    def path(self, shard: str) -> Path:
        return self.folder / f"{shard}.safetensors"

    def times(self, clip: Clip, time: float) -> np.ndarray:
        """Of a window's scenes, past and future."""
        spec = self.scenes
        offsets = spec.bev_times + spec.future_bev_times if spec.bev else spec.frame_times + spec.future_frame_times
        return np.add(clip.times[last_at(clip.times, time)], offsets)

    def keys(self, number: int, clip: Clip, times: np.ndarray) -> np.ndarray:
        """Times of clip `number` share a key exactly when they show the same scene."""
        clocks = [clip.times] if self.scenes.bev else [clip.cameras[name].times for name in self.scenes.cameras]
        return (number << 32) + np.sum([last_at(clock, times) for clock in clocks], 0)

    def write(self, shard: str, keys: np.ndarray, tokens: np.ndarray) -> None:
        about = {"format_version": str(FORMAT_VERSION), "stamp": self.stamp}
        write_bytes(self.path(shard), save({"keys": keys, "tokens": tokens}, about))

    def remainder(self, spec: WindowSpec) -> WindowSpec:
        """What must still be cut from the clip."""
        rest = spec.without_frames()
        return replace(rest, cameras=spec.cameras, frame_times=spec.frame_times) if self.keeps_frames else rest

    def fill(self, window: Window, shard: str, number: int) -> Window:
        assert window.clip is not None
        keys, stored = _open(self.path(shard), self.stamp)
        wanted = self.keys(number, window.clip, self.times(window.clip, window.time))
        rows = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        if (keys[rows] != wanted).any():
            raise UserError(f"{self.path(shard)} lacks window {window.name!r}. Delete it, and train again.")
        tokens = np.stack([stored[row] for row in rows.tolist()])
        tokens = tokens.astype(np.int32) if tokens.dtype == np.uint16 else tokens  # torch can do little with uint16
        window.tokens, window.future_tokens = np.split(tokens, [len(self.scenes.bev_times or self.scenes.frame_times)])
        return window


@lru_cache(64)
def _open(path: Path, stamp: str) -> tuple[np.ndarray, Any]:
    """The keys, and the tokens as a view that reads by offset."""
    try:
        file = safe_open(path, "numpy")
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read token shard {path} ({error}). Delete it, and train again.") from None
    if file.metadata() != {"format_version": str(FORMAT_VERSION), "stamp": stamp}:
        raise UserError(f"{path} was written by another tokenizer or release. Delete it, and train again.")
    return file.get_tensor("keys"), file.get_slice("tokens")
