"""The token stage: every scene that the planner will read is encoded once, and the ranks share the shards."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from tokendrive import interrupt
from tokendrive.config import Experiment
from tokendrive.models.world_model.model import WorldModel
from tokendrive.precision import inference
from tokendrive.ranks import Ranks
from tokendrive.train.run_folder import held
from tokendrive_data.dataset import Dataset
from tokendrive_data.loaders import shield
from tokendrive_data.progress import progress, say
from tokendrive_data.tokens import FORMAT_VERSION, TokenShards
from tokendrive_data.window import bev_at, frames_at
from tokendrive_data.windows import Catalog

CHUNK = 64  # scenes that a loader worker holds at once


def weights_hash(model: nn.Module, *more: object) -> str:
    digest = hashlib.sha256(repr(more).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]


@dataclass
class _Scenes(torch.utils.data.Dataset[np.ndarray]):
    dataset: Dataset
    shards: TokenShards

    def __getitem__(self, key: tuple[int, np.ndarray]) -> np.ndarray:
        (number, times), spec = key, self.shards.scenes
        clip = self.dataset.clip(number, scene=spec.bev is not None)
        return bev_at(clip, times, spec.bev) if spec.bev else frames_at(clip, times, spec)


def write_tokens(model: WorldModel, catalog: Catalog, config: Experiment, ranks: Ranks) -> TokenShards:
    """Write the shards that are missing. Their folder is named by their stamp, so a stale one is never found."""
    data, dataset, tokenizer = config.data, catalog.dataset, model.tokenizer
    lists = [catalog.windows(model.spec, data.split, data.train_windows)]
    lists += [catalog.windows(model.spec, "val", data.eval_windows)] if data.split == "train" else []
    clips, times = (np.concatenate([getattr(windows, name) for windows in lists]) for name in ("clips", "times"))
    listed = hashlib.sha256(clips.tobytes() + times.tobytes()).hexdigest()
    stamp = weights_hash(tokenizer, FORMAT_VERSION, model.scene_spec, model.config.mirror, dataset.digest, listed)
    folder = Path(config.run.shared_dir or config.run.dir, f"tokens-{stamp}")
    shards = TokenShards(folder, stamp, model.scene_spec, model.config.long_memory)

    def encode(scenes: Tensor) -> Tensor:
        scenes = scenes.to(ranks.device)[None]
        copies = torch.cat([scenes, tokenizer.mirror(scenes)]) if model.config.mirror else scenes
        with inference(ranks.bf16, ranks.device):
            return tokenizer.encode(copies).transpose(0, 1).short().cpu()

    with held(folder, ranks, wait=True):
        shard_of = dataset.shard_of[clips]
        missing = [shard for shard in np.unique(shard_of) if not shards.path(dataset.shard_names[shard]).exists()]
        mine = ranks.gather(missing)[0][ranks.rank :: ranks.size]
        workers = ranks.loading(1, config.seed, data.workers).workers
        tokenizer.to(ranks.device).eval()
        with progress("tokens", len(mine)) as show:
            for done, shard in enumerate(mine, 1):
                rows = shard_of == shard
                if not _write_shard(_Scenes(dataset, shards), clips[rows], times[rows], encode, workers):
                    break
                show(done, "shards")
        tokenizer.cpu()
        if ranks.any(interrupt.received()):
            raise interrupt.Interrupted("stopped while writing tokens. Run it again to resume.")
    say(f"tokens: in {folder}" if missing else "tokens: already finished")
    return shards


def _write_shard(
    scenes: _Scenes, clips: np.ndarray, times: np.ndarray, encode: Callable[[Tensor], Tensor], workers: int
) -> bool:
    """False if it was interrupted."""
    dataset, shards, keys, chunks, tokens = scenes.dataset, scenes.shards, [], [], []
    for number in np.unique(clips).tolist():
        clip = dataset.clip(number, scene=False)
        wanted = np.concatenate([shards.times(clip, time) for time in times[clips == number]])
        distinct, first = np.unique(shards.keys(number, clip, wanted), return_index=True)
        keys.append(distinct)
        chunks += [(number, wanted[first[start : start + CHUNK]]) for start in range(0, len(first), CHUNK)]
    for chunk in DataLoader(scenes, batch_size=None, sampler=chunks, num_workers=workers, worker_init_fn=shield):
        if interrupt.received():
            return False
        tokens.append(encode(chunk))
    shards.write(dataset.shard_names[dataset.shard_of[clips[0]]], np.concatenate(keys), torch.cat(tokens).numpy())
    return True
