"""What hides what, among upright boxes seen from the ego's mast."""

import math

import numpy as np

from tokendrive_data.geometry import box_corners, to_local, wrap

MAST = (0.5, 0.0, 2.6)  # where every camera sits, from the ego's centre on the road


def from_mast(ego: np.ndarray, poses: np.ndarray) -> np.ndarray:
    """World poses [frames, boxes, 3] as seen from the foot of the mast, for ego poses [frames, 3]."""
    return to_local(ego[:, None], poses) - [MAST[0], MAST[1], 0]


def bearings(poses: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bearings of each box's right and left edges, for poses as `from_mast` gives them."""
    corners = box_corners(poses, sizes[..., 0], sizes[..., 1])
    centre = np.arctan2(poses[..., 1], poses[..., 0])
    spread = wrap(np.arctan2(corners[..., 1], corners[..., 0]) - centre[..., None])
    return centre + spread.min(-1), centre + spread.max(-1)


def layers(poses: np.ndarray, sizes: np.ndarray, solid: np.ndarray) -> np.ndarray:
    """Each box's place in the painting order [frames, boxes], far to near, or -1 where a solid box wholly hides it.

    Sorting by distance would go wrong beside a long box, so every two that overlap are compared along a ray through
    both. A hidden box has no effect on the order of the rest, which keeps the pictures of twins identical.
    """
    right, left = bearings(poses, sizes)
    first, second = np.triu_indices(len(sizes), 1)
    middle, half = (right + left) / 2, (left - right) / 2
    apart = middle[:, second] - middle[:, first]
    apart -= math.tau * np.rint(apart / math.tau)
    frame, pair = np.nonzero(np.abs(apart) < half[:, first] + half[:, second])
    boxes, apart = np.stack([first[pair], second[pair]]), apart[frame, pair]
    a, b = half[frame, boxes]
    ray = middle[frame, boxes[0]] + (np.maximum(-a, apart - b) + np.minimum(a, apart + b)) / 2
    depths = _depths(poses[frame, boxes], sizes[boxes], ray)
    near, far = np.where(depths[0] < depths[1], boxes, boxes[::-1])

    tall = solid[near] & (sizes[near, 2] >= np.maximum(sizes[far, 2], MAST[2]))
    covers = tall & (np.abs(apart) + half[frame, far] <= half[frame, near])
    order = np.zeros(right.shape, int)
    order[frame[covers], far[covers]] = -1
    shown = (order[frame, near] == 0) & (order[frame, far] == 0)
    near, far = (frame[shown] * len(sizes) + box[shown] for box in (near, far))
    flat = order.reshape(-1)
    for _ in sizes:
        late = flat[near] <= flat[far]
        if not late.any():
            break
        np.maximum.at(flat, near[late], flat[far[late]] + 1)
    return order


def _depths(poses: np.ndarray, sizes: np.ndarray, bearing: np.ndarray) -> np.ndarray:
    """How far a ray from the mast runs before it enters each box."""
    eye = to_local(poses, np.zeros(2))
    direction = np.stack([np.cos(bearing - poses[..., 2]), np.sin(bearing - poses[..., 2])], -1)
    with np.errstate(divide="ignore", invalid="ignore"):
        return ((-np.copysign(sizes[..., :2] / 2, direction) - eye) / direction).max(-1)
