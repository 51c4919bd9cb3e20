"""The action tokenizers: one step of the ego, on uniform grids that have a bin centre at zero.

A track is poses [batch, 2 + steps, 3] in any frame. Its first two are already driven, and give the starting speed.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tokendrive.config import at_least, require
from tokendrive.sequence import Slot
from tokendrive_data.geometry import to_local, to_world

MIN_SPAN = 0.01  # of a grid, if the training set never varies
MAX_OWED_BINS = 3  # rounding that is made up for may reach this far past a grid's end
SLOW_MPS = 1.0  # the eps of DAP's equation 2c


@dataclass
class ActionConfig:
    clip_percent: float = 1.0  # a grid spans the training set without this much of each tail

    def __post_init__(self) -> None:
        require(0 <= self.clip_percent < 50, "model.actions.clip_percent must be from 0 to just under 50")
        at_least(self, "model.actions", **{name: 3 for name in vars(self) if name.endswith("bins")})


@dataclass
class DeltaConfig(ActionConfig):
    bins: int = 128


@dataclass
class CurvatureConfig(ActionConfig):
    clip_percent: float = 0.1
    curvature_bins: int = 64
    acceleration_bins: int = 64


class ActionTokenizer(nn.Module, ABC):
    slots: list[Slot]  # of one step
    bins: Tensor  # of each component
    spacing: Tensor  # between its bins
    zero: Tensor  # the bin whose centre is 0

    def __init__(self, config: ActionConfig, dt: float, bins: list[int]) -> None:
        super().__init__()
        self.config, self.dt = config, dt
        self.register_buffer("bins", torch.tensor(bins), False)
        self.register_buffer("spacing", 2 / self.bins)
        self.register_buffer("zero", self.bins // 2)

    @abstractmethod
    def components(self, track: Tensor) -> Tensor:
        """Each step's exact values [batch, steps, components]."""

    @abstractmethod
    def coordinates(self) -> dict[str, Tensor]:
        """Where each slot's codes lie on their grids: [codes, components], from -1 to 1."""

    @abstractmethod
    def _choose(self, goal: Tensor, speed: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens [batch, slots] that get nearest to the pose `goal`, and by how many bins it was out of reach."""

    @abstractmethod
    def _move(self, tokens: Tensor, speed: Tensor) -> Tensor:
        """The pose that one step's tokens lead to."""

    def fit(self, track: Tensor) -> None:
        tail = self.config.clip_percent / 100
        low, high = self.components(track).flatten(0, 1).quantile(torch.tensor([tail, 1 - tail]), 0)
        low, high = low.clamp(max=0), high.clamp(min=0)
        span = (high - low).clamp(min=MIN_SPAN)
        self.spacing.copy_(span / (self.bins - 1))
        self.zero.copy_((-low / span * (self.bins - 1)).round())

    def _nearest(self, values: Tensor, which: int | slice) -> tuple[Tensor, Tensor]:
        """The bins of these components, and by how many bins each value was clipped."""
        wanted = (values / self.spacing[which]).round().long() + self.zero[which]
        index = wanted.clamp(min=0).minimum(self.bins[which] - 1)
        return index, (index - wanted).abs()

    def _centre(self, index: Tensor, which: int | slice) -> Tensor:
        return (index - self.zero[which]) * self.spacing[which]

    def _speed(self, step: Tensor) -> Tensor:
        """Equation 2a of DAP. A step backwards counts as standing."""
        return step[..., :2].norm(dim=-1) * (step[..., 0] > 0) / self.dt

    def encode(self, track: Tensor) -> Tensor:
        """Tokens [batch, steps, slots]. Each step makes up for the rounding so far, but never for clipping."""
        steps = to_local(track[:, :-1], track[:, 1:])
        fits = self._choose(steps[:, 1:].flatten(0, 1), self._speed(steps[:, :-1]).flatten())[1] == 0
        speed, owed, tokens = self._speed(steps[:, 0]), torch.zeros_like(steps[:, 0]), []
        for step, fit in zip(steps[:, 1:].unbind(1), fits.view(len(track), -1).unbind(1), strict=True):
            goal = to_world(owed, step)
            chosen, clipped = self._choose(goal, speed)
            moved = self._move(chosen, speed)
            speed, owed = self._speed(moved), to_local(moved, goal) * (fit & (clipped <= MAX_OWED_BINS))[:, None]
            tokens.append(chosen)
        return torch.stack(tokens, 1)

    def decode(self, tokens: Tensor, before: Tensor) -> Tensor:
        """The poses [batch, steps, 3] that follow the poses `before` [batch, 2 or more, 3], in their frame."""
        pose, path = before[:, -1], []
        moved = to_local(before[:, -2], pose)
        for chosen in tokens.unbind(1):
            moved = self._move(chosen, self._speed(moved))
            pose = to_world(pose, moved)
            path.append(pose)
        return torch.stack(path, 1)


class DeltaActions(ActionTokenizer):
    """DrivingGPT's: the next pose as seen from this one, with a vocabulary each for dx, dy and dtheta."""

    config: DeltaConfig

    def __init__(self, config: DeltaConfig, dt: float) -> None:
        super().__init__(config, dt, [config.bins] * 3)
        self.slots = [Slot(name, config.bins) for name in ("dx", "dy", "dtheta")]

    def components(self, track: Tensor) -> Tensor:
        return to_local(track[:, 1:-1], track[:, 2:])

    def coordinates(self) -> dict[str, Tensor]:
        return {slot.name: torch.linspace(-1, 1, slot.codes)[:, None] for slot in self.slots}

    def _choose(self, goal: Tensor, speed: Tensor) -> tuple[Tensor, Tensor]:
        index, clipped = self._nearest(goal, slice(None))
        return index, clipped.amax(1)

    def _move(self, tokens: Tensor, speed: Tensor) -> Tensor:
        return self._centre(tokens, slice(None))


class CurvatureActions(ActionTokenizer):
    """DAP's: curvature and acceleration, packed as i_kappa * A + i_a (equations 2 and 3).

    A step's acceleration is from the step before it, where the paper's is to the step after. So a token needs no pose
    beyond the end of its own step, and the history's tokens hold nothing of the future.
    """

    config: CurvatureConfig

    def __init__(self, config: CurvatureConfig, dt: float) -> None:
        super().__init__(config, dt, [config.curvature_bins, config.acceleration_bins])
        self.slots = [Slot("action", config.curvature_bins * config.acceleration_bins)]

    def components(self, track: Tensor) -> Tensor:
        steps = to_local(track[:, :-1], track[:, 1:])
        speeds = self._speed(steps)
        return torch.stack([steps[:, 1:, 2] / speeds[:, 1:].clamp(min=SLOW_MPS), speeds.diff()], -1) / self.dt

    def coordinates(self) -> dict[str, Tensor]:
        return {"action": torch.cartesian_prod(*(torch.linspace(-1, 1, bins) for bins in self.bins.tolist()))}

    def _choose(self, goal: Tensor, speed: Tensor) -> tuple[Tensor, Tensor]:
        dt, (x, y, turn) = self.dt, goal.unbind(1)
        half = self.spacing[1] * dt / 2
        ahead = (x * (turn / 2).cos() + y * (turn / 2).sin()) / dt
        # Aiming below zero rounds to a full stop, where the nearest bin might leave the car creeping.
        wanted = torch.where(ahead < half, -0.999 * half * (speed > 0), ahead)
        i_a, too_hard = self._nearest((wanted - speed) / dt, 1)
        speed = (speed + self._centre(i_a, 1) * dt).clamp(min=0)
        # An arc cannot meet both a heading and a point, so half of the sideways miss is steered out.
        turn = turn + (y - x * (turn / 2).tan()) / (2 * (speed * dt).clamp(min=1))
        i_kappa, too_sharp = self._nearest(turn / dt / speed.clamp(min=SLOW_MPS) * (speed > 0), 0)
        backwards = (-ahead / (2 * half)).long()
        return (i_kappa * self.config.acceleration_bins + i_a)[:, None], too_hard.maximum(too_sharp).maximum(backwards)

    def _move(self, tokens: Tensor, speed: Tensor) -> Tensor:
        bins = self.config.acceleration_bins
        speed = (speed + self._centre(tokens[:, 0] % bins, 1) * self.dt).clamp(min=0)
        turn = self._centre(tokens[:, 0] // bins, 0) * speed.clamp(min=SLOW_MPS) * (speed > 0) * self.dt
        return torch.stack([speed * self.dt * (turn / 2).cos(), speed * self.dt * (turn / 2).sin(), turn], 1)
