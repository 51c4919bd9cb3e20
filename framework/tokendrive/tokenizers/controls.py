"""Alpamayo-R1's regularised fit from poses to unicycle controls, and its control tokens."""

import torch
from torch import Tensor

from tokendrive_data.geometry import wrap

# Of acceleration and curvature, in the released Alpamayo-R1 checkpoints. Tokens span ten deviations on each side.
MEAN = (0.029027, 0.00026922)
STD = (0.681043, 0.0261483)
SPAN = 10.0


def _solve(design: Tensor, target: Tensor, order: int, weight: float, ridge: float, first: Tensor | None) -> Tensor:
    """Least squares with a penalty on differences of this `order`. `first`, if given, fixes the first unknown."""
    eye = torch.eye(design.shape[-1], dtype=target.dtype, device=target.device)
    differences = eye.diff(order, 0)
    normal = design.mT @ design + weight * differences.T @ differences + ridge * eye
    right = design.mT @ target[..., None]
    if first is not None:
        normal, right = normal[..., 1:, 1:], right[..., 1:, :] - normal[..., 1:, :1] * first[:, None, None]
    factor = torch.linalg.cholesky_ex(normal).L
    right = torch.linalg.solve_triangular(factor, right, upper=False)
    solved = torch.linalg.solve_triangular(factor.mT, right, upper=True)[..., 0]
    return solved if first is None else torch.cat([first[:, None], solved], 1)


def _fit_speeds(poses: Tensor, dt: float, first: Tensor | None) -> tuple[Tensor, Tensor]:
    """Smooth headings and signed speeds at each of `poses` [batch, n, 3]. In float64, which autocast leaves alone."""
    poses = poses.double()
    eye = torch.eye(poses.shape[1], dtype=poses.dtype, device=poses.device)
    turned = wrap(poses[..., 2].diff(prepend=poses[:, :1, 2])).cumsum(1)
    yaw = poses[:, :1, 2] + _solve(eye, turned, 3, 1e-6 / dt**6, 1e-8, turned[:, 0])
    design = torch.cat([(eye[:-1] + eye[1:]) * part[:, None] for part in (yaw.cos(), yaw.sin())], 1)
    target = 2 * poses[..., :2].diff(dim=1).mT.flatten(1) / dt
    return yaw, _solve(design, target, 3, 1e-6 / dt**6, 1e-4, first)


def present_speed(past: Tensor, dt: float) -> Tensor:
    """The signed speed at the last of the poses `past` [batch, n, 3], from them alone."""
    return _fit_speeds(past, dt, None)[1][:, -1].float()


def fit_controls(future: Tensor, speed: Tensor, dt: float) -> Tensor:
    """Acceleration and curvature [batch, steps, 2] that drive through `future` [batch, steps, 3] from `speed`."""
    yaw, speeds = _fit_speeds(torch.cat([torch.zeros_like(future[:, :1]), future], 1), dt, speed.double())
    eye = torch.eye(future.shape[1], dtype=yaw.dtype, device=yaw.device)
    acceleration = _solve(eye, speeds.diff() / dt, 2, 1e-4 / dt**4, 1e-4, None)
    distance = speeds[:, :-1] * dt + acceleration * dt**2 / 2
    curvature = _solve(distance.diag_embed(), yaw.diff(), 2, 1e-4 / dt**4, 1e-4, None)
    return torch.stack([acceleration, curvature], -1).float()


def standardize(controls: Tensor) -> Tensor:
    return torch.stack([(controls[..., k] - MEAN[k]) / STD[k] for k in range(2)], -1).clamp(-SPAN, SPAN)


def control_tokens(controls: Tensor, bins: int) -> Tensor:
    """[batch, 2 * steps] tokens in the order a_0, kappa_0, a_1, kappa_1..."""
    return ((standardize(controls) + SPAN) / (2 * SPAN) * (bins - 1)).round().long().flatten(1)
