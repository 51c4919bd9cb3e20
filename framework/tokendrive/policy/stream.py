"""Planning tick by tick, without doing any image's work twice."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from tokendrive.config import Sampling, require
from tokendrive.plan import Plan
from tokendrive_data.batches import Batch, seed_of
from tokendrive_data.bev import Surroundings
from tokendrive_data.clip import Command, last_at
from tokendrive_data.images import decode_jpeg, resize
from tokendrive_data.window import WindowSpec, past_poses

Frames = Mapping[str, np.ndarray | bytes]  # by camera name: RGB uint8 of any size, or a JPEG file


@dataclass
class FrameCache:
    """What a model has already worked out about one stream's frames."""

    frames: list[float] = field(default_factory=list)  # when each of the window's frames was taken
    moments: list[float] = field(default_factory=list)  # and the time that it stands for
    known: dict[Hashable, dict[float, Tensor]] = field(default_factory=dict)


class FrameCaches:
    """Those of a batch of streams. It reaches the model as `batch["cache"]`."""

    def __init__(self, caches: Sequence[FrameCache]) -> None:
        self._caches, self.frames, self.moments = caches, caches[0].frames, caches[0].moments
        same = all((cache.frames, cache.moments) == (self.frames, self.moments) for cache in caches)
        require(same, "streams that plan together must have had their frames at the same times")

    def reuse(self, kind: Hashable, times: Sequence[float], compute: Callable[[list[int]], Tensor]) -> Tensor:
        """Stack [batch, times, ...], calling `compute` with the indices of only those times that are new."""
        known = [{at: x for at, x in cache.known.get(kind, {}).items() if at >= times[0]} for cache in self._caches]
        if new := {time: index for index, time in enumerate(times) if any(time not in own for own in known)}:
            for own, computed in zip(known, compute(list(new.values())), strict=True):
                own.update(zip(new, computed, strict=True))
        for cache, own in zip(self._caches, known, strict=True):
            cache.known[kind] = own
        return torch.stack([own[time] for own in known for time in times]).unflatten(0, (len(known), -1))


class Stream:
    """Its plans equal those made from scratch on the same ticks. Until the history fills, the first frame repeats."""

    def __init__(self, spec: WindowSpec, device: torch.device, plan: Callable[[Batch, Sampling], list[Plan]]) -> None:
        self.spec, self._device, self._plan = spec, device, plan
        self._poses: dict[float, np.ndarray] = {}
        self._frames: dict[float, Tensor] = {}
        self._bev: dict[float, np.ndarray] = {}
        self._around: Surroundings | None = None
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
        self._poses[time], self._around = pose, around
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
                frame = np.asarray(frame)  # a Pillow image will do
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
        _checked([command], samples, **how)  # first, so that a refused tick can be given again
        self.observe(time, frames, pose, around)
        return self.plan_together([self], [command], samples, **how)[0]

    @staticmethod
    def plan_together(streams: Sequence["Stream"], commands: Sequence[int], samples: int = 0, **how: Any) -> list[Plan]:
        """Plan from each one's last tick in one batch. They are streams of one policy."""
        sampling = _checked(commands, samples, **how)
        batches = [stream._batch(command) for stream, command in zip(streams, commands, strict=True)]
        cache = FrameCaches([batch.pop("cache") for batch in batches])
        return streams[0]._plan(default_collate(batches) | {"cache": cache}, sampling)

    def _batch(self, command: int) -> Batch:
        spec, times, taken = self.spec, np.array(list(self._poses)), np.array(list(self._frames))
        time = float(times[-1])
        moments, cache = np.add(time, spec.frame_times), self._cache
        if time - times[0] < spec.past_dt:  # the guessed motion before the first tick will still change
            cache = FrameCache()
        cache.frames, cache.moments = taken[last_at(taken, moments)].tolist(), moments.round(6).tolist()
        past = past_poses(times, np.array(list(self._poses.values())), spec)
        batch = {"past": past, "command": int(command), "seed": seed_of(0, f"@{time:.3f}"), "cache": cache}
        if cache.frames:
            batch["frames"] = torch.stack([self._frames[at] for at in cache.frames])
        if spec.bev and self._around:
            rasters = [self._bev[at] for at in times[last_at(times, np.add(time, spec.bev_times))].tolist()]
            batch["bev"], batch["lanes"] = np.stack(rasters), self._around.lanes(self._poses[time])
        return batch


def _checked(commands: Sequence[int], samples: int, **how: Any) -> Sampling:
    for command in commands:
        require(command in list(Command), f"command={command!r}: use Command.LEFT, STRAIGHT, RIGHT or UNKNOWN")
    return Sampling(samples, **how)
