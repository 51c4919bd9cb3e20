"""Planning tick by tick, without doing any image's work twice."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokendrive.config import Sampling, require
from tokendrive.plan import Plan
from tokendrive_data.batches import Batch, seed_of
from tokendrive_data.bev import Surroundings
from tokendrive_data.clip import Command, last_at
from tokendrive_data.images import decode_jpeg, resize
from tokendrive_data.window import WindowSpec, past_poses

Frames = Mapping[str, np.ndarray | bytes]  # by camera name: RGB uint8 of any size, or a JPEG file


class FrameCache:
    """What a model has already worked out about each frame. It reaches the model as `batch["cache"]`."""

    def __init__(self) -> None:
        self.frames: list[float] = []  # when each of the window's frames was taken
        self.moments: list[float] = []  # and the time that it stands for
        self._known: dict[Hashable, dict[float, Tensor]] = {}

    def reuse(self, kind: Hashable, times: Sequence[float], compute: Callable[[list[int]], Tensor]) -> Tensor:
        """Stack [batch, times, ...], calling `compute` with the indices of only those times that are new."""
        known = {time: value for time, value in self._known.get(kind, {}).items() if time >= times[0]}
        if new := {time: index for index, time in enumerate(times) if time not in known}:
            known.update(zip(new, compute(list(new.values())).unbind(1), strict=True))
        self._known[kind] = known
        return torch.stack([known[time] for time in times], 1)


class Stream:
    """Its plans equal those made from scratch on the same ticks. Until the history fills, the first frame repeats."""

    def __init__(self, spec: WindowSpec, device: torch.device, plan: Callable[[Batch, Sampling], list[Plan]]) -> None:
        self.spec, self._device, self._plan = spec, device, plan
        self._poses: dict[float, np.ndarray] = {}
        self._frames: dict[float, Tensor] = {}
        self._bev: dict[float, np.ndarray] = {}
        self._cache = FrameCache()

    def observe(self, time: float, frames: Frames, pose: np.ndarray, around: Surroundings | None = None) -> None:
        """Record a tick without planning. `pose` is x, y and yaw in any fixed frame. `frames` may be empty.

        A policy that reads a BEV needs the map and the road users `around` it at every tick.
        """
        spec, pose = self.spec, np.array(pose, float)
        require(pose.shape == (3,) and np.isfinite([time, *pose]).all(), "a tick needs a finite time, x, y and yaw")
        require(time > max(self._poses, default=-np.inf), f"the tick at {time} s is not after the one before it")
        require(around or not spec.bev, "this policy reads a BEV, so a tick needs around=Surroundings(map, agents)")
        if frames or not self._frames:
            self._frames[time] = torch.from_numpy(self._pixels(frames)).to(self._device)
        self._poses[time] = pose
        if spec.bev and around:
            self._bev[time] = around.raster(spec.bev, time, pose)
        for kept in (self._poses, self._frames, self._bev):
            times = list(kept)
            for old in times[: last_at(np.array(times), time - spec.history_s - spec.past_dt)]:
                del kept[old]

    def _pixels(self, frames: Frames) -> np.ndarray:
        width, height = self.spec.size
        pixels = np.empty((len(self.spec.cameras), height, width, 3), np.uint8)
        for out, name in zip(pixels, self.spec.cameras, strict=True):
            require(name in frames, f"the tick has no frame of camera {name!r}")
            frame = frames[name]
            if isinstance(frame, bytes):
                decode_jpeg(frame, out)
            else:
                rgb = frame.dtype == np.uint8 and frame.shape[2:] == (3,)
                require(rgb, f"the frame of camera {name!r} must be uint8 [height, width, 3]")
                out[:] = resize(frame, width, height)
        return pixels

    def tick(
        self,
        time: float,
        frames: Frames,
        pose: np.ndarray,
        command: int = Command.UNKNOWN,
        samples: int = 0,
        around: Surroundings | None = None,
        **how: Any,
    ) -> Plan:
        """Record a tick and plan from it. `how` takes `temperature`, `top_k` and `top_p`."""
        sampling, command = Sampling(samples, **how), Command(command)
        self.observe(time, frames, pose, around)
        spec, times, taken = self.spec, np.array(list(self._poses)), np.array(list(self._frames))
        moments = np.add(time, spec.frame_times)
        cache = self._cache
        if time - times[0] < spec.past_dt:  # the guessed motion before the first tick will still change
            cache = FrameCache()
        cache.frames, cache.moments = taken[last_at(taken, moments)].tolist(), moments.round(6).tolist()
        batch = {
            "past": torch.from_numpy(past_poses(times, np.array(list(self._poses.values())), spec))[None],
            "command": torch.tensor([command]),
            "seed": torch.tensor([seed_of(0, f"@{time:.3f}")]),
            "cache": cache,
        }
        if cache.frames:
            batch["frames"] = torch.stack([self._frames[at] for at in cache.frames])[None]
        if spec.bev and around:
            rasters = [self._bev[at] for at in times[last_at(times, np.add(time, spec.bev_times))].tolist()]
            batch["bev"] = torch.from_numpy(np.stack(rasters))[None]
            batch["lanes"] = torch.from_numpy(around.lanes(self._poses[time]))[None]
        return self._plan(batch, sampling)[0]
