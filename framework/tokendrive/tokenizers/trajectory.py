"""The FSQ trajectory tokenizer. COMPACT-VA names FSQ and gives no more, so the design is ours.

The horizon is split into chunks, each with a speed token and a steering token that decode to unicycle controls.
A chunk is encoded from where the decoded path has got to, so rounding does not pile up along the horizon.
"""

import math
from dataclasses import dataclass, field
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokendrive.config import at_least, require
from tokendrive.metrics import behavior_scores
from tokendrive.nn.trainable import Trainable
from tokendrive.precision import full_precision
from tokendrive.sequence import Slot
from tokendrive.tokenizers.controls import present_speed
from tokendrive_data.batches import Batch
from tokendrive_data.geometry import to_local, to_world, unicycle
from tokendrive_data.window import WindowSpec

REST_MPS = 0.12  # a slower car decodes to one that stands exactly still


@dataclass
class TrajectoryConfig:
    dt: float = 0.1
    steps: int = 64
    chunks: int = 8
    levels: list[int] = field(default_factory=lambda: [8, 5, 5, 5])
    width: int = 256

    def __post_init__(self) -> None:
        at_least(self, "model.tokenizer", dt=0.01, steps=4, chunks=1, width=1)
        require(self.steps % self.chunks == 0, "model.tokenizer.steps must be a multiple of its chunks")
        require(min(self.levels, default=0) >= 3, "model.tokenizer.levels must each be at least 3")


def _net(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, outputs)
    )


@cache
def _quantizer(levels: tuple[int, ...], device: torch.device) -> nn.Module:
    """Only training needs it, and its library takes as long to import as torch."""
    from vector_quantize_pytorch import FSQ

    return FSQ(levels).to(device)


class TrajectoryTokenizer(Trainable):
    codebook: Tensor

    def __init__(self, config: TrajectoryConfig, past_dt: float, past_steps: int) -> None:
        super().__init__()
        self.config = config
        self.spec = WindowSpec(config.dt, config.steps, past_dt, past_steps)
        self.codes = math.prod(config.levels)
        self.slots = [Slot("speed", self.codes), Slot("steering", self.codes)] * config.chunks
        n, digits = config.steps // config.chunks, len(config.levels)
        axes = [(torch.arange(level) - level // 2) / (level // 2) for level in reversed(config.levels)]
        self.register_buffer("codebook", torch.cartesian_prod(*axes).view(-1, digits).flip(1), False)  # FSQ's own
        self.encode_speed, self.decode_speed = _net(n + 3, config.width, digits), _net(digits + 2, config.width, n)
        self.encode_steering = _net(3 * n + 2, config.width, digits)
        self.decode_steering = _net(digits + 2, config.width, n)

    def start_speed(self, past: Tensor) -> Tensor:
        return present_speed(past[:, -1 - self.spec.past_steps :], self.spec.past_dt)

    def _encode_chunk(self, pose: Tensor, speed: Tensor, true_poses: Tensor, true_speeds: Tensor) -> Tensor:
        x, y, yaw = to_local(pose[:, None], true_poses).unbind(-1)
        behind = x[:, :1] - true_speeds[:, :1] * self.config.dt
        state = _state(speed)
        along = self.encode_speed(torch.cat([true_speeds - speed[:, None], behind, state], 1))
        across = self.encode_steering(torch.cat([2 * y, 10 * yaw, true_speeds / 10, state], 1))
        return torch.stack([along, across], 1)

    def _decode_chunk(self, pose: Tensor, speed: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
        dt, state = self.config.dt, _state(speed)
        speeds = speed[:, None] + 4 * dt * self.decode_speed(torch.cat([2 * codes[:, 0], state], 1)).cumsum(1)
        speeds = speeds - (speeds * (speeds.abs() < REST_MPS)).detach()
        sharpest = 0.3 / (1 + (speed[:, None].detach() / 5) ** 2)  # the same tyres turn less at speed
        curvature = sharpest * self.decode_steering(torch.cat([2 * codes[:, 1], state], 1))
        poses, _ = unicycle(speed, speeds.diff(prepend=speed[:, None]) / dt, curvature, dt)
        return to_world(pose[:, None], poses), speeds

    @full_precision()
    def round_trip(self, future: Tensor, speed: Tensor) -> tuple[Tensor, Tensor]:
        """Poses [batch, steps, 3] and the present speed to tokens [batch, 2 * chunks], and what those decode to."""
        fsq = _quantizer(tuple(self.config.levels), future.device)
        pose, tokens, path, chunks = torch.zeros_like(future[:, 0]), [], [], self.config.chunks
        for poses, speeds in zip(future.chunk(chunks, 1), self._speeds(future).chunk(chunks, 1), strict=True):
            codes, indices = fsq(self._encode_chunk(pose, speed, poses, speeds))
            decoded, decoded_speeds = self._decode_chunk(pose, speed, codes)
            pose, speed = decoded[:, -1], decoded_speeds[:, -1]
            tokens.append(indices.long())
            path.append(decoded)
        return torch.cat(tokens, 1), torch.cat(path, 1)

    @full_precision()
    def decode(self, tokens: Tensor, speed: Tensor) -> Tensor:
        pose, path = speed.new_zeros(len(speed), 3), []
        for codes in self.codebook[tokens].split(2, 1):
            decoded, speeds = self._decode_chunk(pose, speed, codes)
            pose, speed = decoded[:, -1], speeds[:, -1]
            path.append(decoded)
        return torch.cat(path, 1)

    def _speeds(self, path: Tensor) -> Tensor:
        """Each step's signed speed along the heading."""
        return to_local(F.pad(path[:, :-1], (0, 0, 1, 0)), path)[..., 0] / self.config.dt

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        future = batch["future"].clone()
        future[..., 1:] *= 1 - 2 * (batch["seed"] % 2)[:, None, None]  # half of the windows are mirrored
        tokens, path = self.round_trip(future, self.start_speed(batch["past"]))
        position = F.smooth_l1_loss(path[..., :2], future[..., :2], beta=0.1)
        heading = F.smooth_l1_loss(path[..., 2], future[..., 2], beta=0.02)
        speed = F.smooth_l1_loss(self._speeds(path), self._speeds(future), beta=0.05)
        use = F.one_hot(tokens.view(-1, 2) % self.codes, self.codes).sum(0)  # NaN gives codes out of range
        error = (path - future)[..., :2].norm(dim=-1).mean()
        return {"loss": position + 3 * heading + 2 * speed, "round_trip_m": error, "speed": use[0], "steering": use[1]}

    def validate(self, batch: Batch) -> dict[str, Tensor]:
        """With the behaviour metrics of the truth's own tokens, which are the most that a planner can aim at."""
        _, path = self.round_trip(batch["future"], self.start_speed(batch["past"]))
        scores = behavior_scores(path, batch["future"], self.config.dt)
        return super().validate(batch) | {name: scores[name] for name in ("stop_success_rate", "go_success_rate")}


def _state(speed: Tensor) -> Tensor:
    return torch.stack([speed / 10, speed.tanh()], 1)
