"""The rewards of SAC-BC, against the logged map and road users. Each is 0 at best."""

import numpy as np

from tokendrive.metrics.comfort import COMFORT_BOUNDS, comfort_signals
from tokendrive.metrics.scene import Road, Traffic
from tokendrive_data.geometry import to_world
from tokendrive_data.window import Window

CLEARANCE_M = 1.0  # nearer than this to a road user costs, up to 1 at contact
LANE_M = (0.5, 2.0)  # from a centreline: where the cost starts, and where it reaches 1
COMFORT_SHARE = 0.5  # of a comfort bound: where the cost starts, to reach 1 at the bound


def rewards(window: Window, paths: np.ndarray, before: np.ndarray, dt: float) -> dict[str, np.ndarray]:
    """Each step's rewards [n, steps], for ego-frame paths [n, steps, 3] that follow the two poses `before`."""
    assert window.clip is not None and window.origin is not None
    clip, poses = window.clip, to_world(window.origin, paths)
    clearance = lane = np.zeros(paths.shape[:2])
    if clip.agents is not None:
        traffic = Traffic(*clip.agents.at(window.time + dt * np.arange(1, paths.shape[1] + 1)))
        clearance = traffic.clearance(clip.body.corners(poses), CLEARANCE_M) / CLEARANCE_M - 1
    if road := Road.of(clip.map):
        lane = -np.interp(np.linalg.norm(road.lane_center(poses) - poses[..., :2], axis=-1), LANE_M, (0, 1))
    signals = comfort_signals(np.concatenate([np.tile(before, (len(paths), 1, 1)), paths], 1), dt)
    strain = [np.maximum(signals[name] / low, signals[name] / high) for name, (low, high) in COMFORT_BOUNDS.items()]
    comfort = -np.interp(np.max(strain, 0), (COMFORT_SHARE, 1), (0, 1))
    return {"clearance": clearance, "lane": lane, "comfort": comfort}
