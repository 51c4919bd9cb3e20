"""The hierarchical memory (equations 1 and 2): the older an image is, the fewer tokens it keeps."""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from tokendrive.config import at_least, require
from tokendrive.nn.encoder import EncoderConfig, ImageEncoder
from tokendrive.nn.qformer import QFormer
from tokendrive.nn.transformer import embedding, mlp
from tokendrive.sequence import Prefix
from tokendrive_data.batches import Batch
from tokendrive_data.geometry import to_local


@dataclass
class MemoryConfig:
    frame_dt: float = 0.25
    steps: list[int] = field(default_factory=lambda: [4, 5, 11])  # frames in each level, newest first
    ratios: list[int] = field(default_factory=lambda: [1, 16, 80])  # each level's cumulative compression
    motion_steps: int = 2  # an image is compressed with the ego's motion over this many frames before it
    layers: int = 2  # of the Q-former

    def __post_init__(self) -> None:
        at_least(self, "model.memory", frame_dt=0.01, motion_steps=1, layers=1)
        require(len(self.steps) == len(self.ratios) > 0, "model.memory needs as many steps as ratios")
        require(min(self.steps + self.ratios) >= 1, "model.memory.steps and ratios must each be at least 1")
        require(self.ratios == sorted(self.ratios), "model.memory.ratios must not fall: they are cumulative")


class MotionEmbedding(nn.Module):
    """Poses [..., steps + 1, 3] to one token: sinusoids of each step's velocity, through an MLP."""

    frequencies: Tensor

    def __init__(self, steps: int, dt: float, width: int, turns: bool = True) -> None:
        super().__init__()
        frequencies = torch.tensor([[1.0], [1.0 * turns], [10.0 * turns]]) * torch.tensor([0.04, 0.15, 0.5, 1.5]) / dt
        self.register_buffer("frequencies", frequencies, False)
        self.mlp = mlp(steps * 2 * frequencies.numel(), 2 * width, width)

    def forward(self, poses: Tensor) -> Tensor:
        angles = (to_local(poses[..., :-1, :], poses[..., 1:, :])[..., None] * self.frequencies).flatten(-3)
        return self.mlp(torch.cat([angles.sin(), angles.cos()], -1))


class Memory(nn.Module):
    positions: Tensor

    def __init__(
        self, config: MemoryConfig, encoder: EncoderConfig, cameras: int, width: int, heads: int, stride: int = 1
    ) -> None:
        """The frames lie `stride` steps of `frame_dt` apart."""
        super().__init__()
        require(cameras, "this model reads cameras, and the dataset has none (or data.cameras=0)")
        require(config.ratios[-1] <= encoder.tokens, f"model.memory.ratios: an image has only {encoder.tokens} tokens")
        self.config, self.stride = config, stride
        ratios = [ratio for steps, ratio in zip(config.steps, config.ratios, strict=True) for _ in range(steps)][::-1]
        self.frame_times = tuple(-config.frame_dt * stride * age for age in reversed(range(len(ratios))))
        self.encoder = ImageEncoder(encoder, width)
        self.ages, self.cameras = embedding(len(ratios), width, std=0.2), embedding(cameras, width, std=0.2)
        compressed = {str(level): encoder.tokens // ratio for level, ratio in enumerate(config.ratios) if ratio > 1}
        self.queries = nn.ParameterDict({level: embedding(n, width, std=0.2) for level, n in compressed.items()})
        self.past_steps = (len(ratios) - 1) * stride + config.motion_steps if compressed else 0
        if compressed:
            self.qformer = QFormer(width, heads, config.layers)
            self.motion = MotionEmbedding(config.motion_steps, config.frame_dt, width)
            self.levels = nn.ParameterDict({level: embedding(width, std=0.2) for level in compressed})
        # The RoPE step grows with the ratio, so each token keeps its place in the uncompressed sequence.
        positions = [
            (frame * cameras + camera) * encoder.tokens + token * ratio
            for frame, ratio in enumerate(ratios)
            for camera in range(cameras)
            for token in range(encoder.tokens // ratio)
        ]
        self.register_buffer("positions", torch.tensor(positions), False)
        self.level_tokens = [
            n * cameras * (encoder.tokens // r) for n, r in zip(config.steps, config.ratios, strict=True)
        ][::-1]
        self.span = len(ratios) * cameras * encoder.tokens

    def forward(self, batch: Batch) -> Prefix:
        frames, cache = batch["frames"], batch.get("cache")
        if cache is None:
            return self.remember(self.encoder(frames), batch)
        return self.remember(cache.reuse("images", cache.frames, lambda new: self.encoder(frames[:, new])), batch)

    def remember(self, x: Tensor, batch: Batch) -> Prefix:
        """Image tokens [batch, frames, cameras, tokens, width] to memory, oldest first. A level feeds the next."""
        cache, kept = batch.get("cache"), []
        for level, steps in enumerate(self.config.steps):
            count = x.shape[1]  # the frames of this level and of all older ones
            if str(level) in self.queries:
                compress = partial(self._compress, str(level), x, batch["past"])
                x = cache.reuse(level, cache.moments[:count], compress) if cache else compress(slice(count))
            x, own = x.split([count - steps, steps], 1)
            kept.append((own + (self.ages[count - steps : count, None] + self.cameras)[:, :, None]).flatten(1, 3))
        return Prefix(torch.cat(kept[::-1], 1), self.positions)

    def _compress(self, level: str, x: Tensor, past: Tensor, which: slice | list[int]) -> Tensor:
        """Nothing here depends on the present, so a stream compresses an image once per level."""
        spans = past[:, -1 - self.past_steps :].unfold(1, self.config.motion_steps + 1, self.stride).mT
        condition = self.motion(spans[:, which])[:, :, None] + self.cameras + self.levels[level]
        tokens = self.qformer(self.queries[level], x[:, which].flatten(0, 2), condition.flatten(0, 2))
        return tokens.unflatten(0, condition.shape[:3])
