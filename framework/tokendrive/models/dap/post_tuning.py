"""Post-tuning: ease a plan back into its lane, and smooth it. DAP names this step, and the design is ours."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tokendrive.config import at_least
from tokendrive_data.geometry import STOPPED_MPS, step_speeds, to_local

SAME_WAY = math.cos(math.radians(35))


@dataclass
class PostTuningConfig:
    smoothing: float = 0.005  # s^6: the weight of squared jerk against squared distance from the plan
    lane_margin_m: float = 0.3  # a pose may be this far to the side of a centreline
    lane_reach_m: float = 3.0  # and one that is further than this from any is left alone

    def __post_init__(self) -> None:
        at_least(self, "model.post_tuning", smoothing=0, lane_margin_m=0, lane_reach_m=0)


def post_tune(poses: Tensor, track: Tensor, lanes: Tensor | None, dt: float, config: PostTuningConfig) -> Tensor:
    """Plans [batch, samples, steps, 3] that follow `track`. Until a plan moves off, it stays exactly as it is."""
    moved = (step_speeds(poses, dt) >= STOPPED_MPS).cumsum(-1)[..., None] > 0
    wanted = poses if lanes is None else poses + _into_lane(poses, lanes, dt, config) * moved
    return torch.where(moved, _smoothed(wanted, track[:, None, -3:], config.smoothing / dt**6), poses)


def _into_lane(poses: Tensor, lanes: Tensor, dt: float, config: PostTuningConfig) -> Tensor:
    """The sideways shift to within the margin of the nearest centreline that runs the same way."""
    seen = to_local(lanes[:, None, None], poses[..., None, :])  # [batch, samples, steps, lane points, 3]
    distance = seen[..., :2].norm(dim=-1).where(seen[..., 2].cos() > SAME_WAY, torch.inf)
    distance, nearest = distance.min(-1)
    _, left, askew = seen.take_along_dim(nearest[..., None, None], -2)[..., 0, :].unbind(-1)
    excess = left - left.clamp(-config.lane_margin_m, config.lane_margin_m)
    limit = 0.1 * dt * step_speeds(poses, dt).cumsum(-1)  # a car cannot move sideways without moving on
    excess, heading = excess.clamp(-limit, limit), poses[..., 2] - askew
    shift = torch.stack([excess * heading.sin(), -excess * heading.cos(), torch.zeros_like(excess)], -1)
    return shift.where(distance[..., None] < config.lane_reach_m, 0)


def _smoothed(poses: Tensor, before: Tensor, weight: float) -> Tensor:
    """Least squares with a penalty on third differences, which start from the three poses `before`."""
    eye = torch.eye(3 + poses.shape[-2], dtype=torch.float64, device=poses.device)  # autocast leaves float64 alone
    fixed, free = eye.diff(3, 0).split([3, poses.shape[-2]], 1)
    right = poses.double() - weight * free.T @ fixed @ before.double()
    return ((eye[3:, 3:] + weight * free.T @ free).inverse() @ right).float()
