"""What a planner answers with."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class Plan:
    """Poses (x, y, yaw) in the ego frame of the present. The first is at `dt`."""

    poses: np.ndarray  # [steps, 3], the greedy plan
    samples: np.ndarray  # [n, steps, 3], where n may be 0
    dt: float
    notes: dict[str, float] = field(default_factory=dict)  # the model's own figures for this window
