"""Listing a dataset's windows from its manifest alone, and cutting them on demand."""

import copy
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Literal

import numpy as np

from tokendrive_data.clip import Clip
from tokendrive_data.dataset import Dataset, read_manifest, size_faults, without_gc
from tokendrive_data.errors import UserError
from tokendrive_data.listing import list_moments, moment_keys, stops_and_goes
from tokendrive_data.manifest import ClipEntry, Manifest
from tokendrive_data.options import DataOptions
from tokendrive_data.store import open_store
from tokendrive_data.tokens import TokenShards
from tokendrive_data.window import Window, WindowSpec, cut_window


class Windows:
    """A numbered list of windows. It holds only arrays, so that loader workers share its memory."""

    def __init__(self, dataset: Dataset, spec: WindowSpec, clips: np.ndarray, times: np.ndarray) -> None:
        self.dataset, self.spec, self.clips, self.times = dataset, spec, clips, times
        self.why_none = ""
        self.tokens: TokenShards | None = None  # read in place of the scenes that they stand for

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, number: int) -> Window:
        load = _recent_scene if self.spec.bev and not self.tokens else _recent_clip
        return self.cut(number, load(self.dataset, int(self.clips[number])))

    def cut(self, number: int, clip: Clip, frames: bool = True) -> Window:
        time = float(self.times[number])
        mark = next((name for name, at in (clip.marks or {}).items() if at == time), "")
        if frames and self.tokens:
            window, at = cut_window(clip, time, self.tokens.remainder(self.spec), mark), int(self.clips[number])
            return self.tokens.fill(window, self.dataset.shard_names[self.dataset.shard_of[at]], at)
        return cut_window(clip, time, self.spec if frames else self.spec.without_frames(), mark)

    def poses_only(self, number: int) -> Window:
        return self.cut(number, _recent_clip(self.dataset, int(self.clips[number])), frames=False)

    def find(self, which: str) -> int:
        """The number of a window, given as its name or its number."""
        if which.isdecimal() and int(which) < len(self):
            return int(which)
        for number, time in enumerate(self.times.tolist()):
            if which.endswith(f"@{time:.3f}") and self.poses_only(number).name == which:
                return number
        first = self.poses_only(0).name
        raise UserError(f"there is no window {which!r}. Give a number below {len(self)}, or a name such as {first}")

    def with_scene(self, number: int, frames: bool = True) -> Window:
        """The window with its clip's agents and map, for scores and pictures."""
        return self.cut(number, _recent_scene(self.dataset, int(self.clips[number])), frames)

    def moments(self) -> np.ndarray:
        """A number for each window, which twins' windows of the same time share."""
        return np.unique(moment_keys(self.dataset.pair_of[self.clips], self.times), return_inverse=True)[1]

    def at_most(self, count: int) -> "Windows":
        """Windows spread evenly over the list, without parting twins."""
        if not 0 < count < len(self):
            return self
        turns = (self.moments() * 0.6180339887498949) % 1
        limit = np.partition(turns, count)[count]
        kept = np.flatnonzero(turns < limit) if limit > turns.min() else np.flatnonzero(turns == limit)[:count]
        return self.subset(kept)

    def among(self, others: "Windows") -> np.ndarray:
        """Whether each window is in that list too."""
        return np.isin(moment_keys(self.clips, self.times), moment_keys(others.clips, others.times))

    def subset(self, kept: np.ndarray) -> "Windows":
        subset = copy.copy(self)
        subset.clips, subset.times = self.clips[kept], self.times[kept]
        return subset

    def require(self) -> "Windows":
        if not len(self):
            raise UserError(self.why_none)
        return self


@lru_cache(2048)
def _recent_clip(dataset: Dataset, number: int) -> Clip:
    return dataset.clip(number, scene=False)


@lru_cache(4)
def _recent_scene(dataset: Dataset, number: int) -> Clip:
    return dataset.clip(number)


class Catalog:
    """An opened dataset, with what it takes to list windows."""

    def __init__(self, options: DataOptions) -> None:
        if not options.path:
            raise UserError("set data.path to a dataset. `tokendrive data generate OUT` makes one.")
        store = open_store(options.path)
        self.options = options
        self.manifest: Manifest = read_manifest(store)
        for fault in size_faults(store, self.manifest["shards"]):
            raise UserError(f"{fault}. Copy or import the dataset again.")
        self.dataset = Dataset(store, self.manifest)
        self.tokens: TokenShards | None = None  # once a run has written them, its windows read them

    def _entries(self) -> Iterator[tuple[str, ClipEntry]]:
        return ((shard["split"], clip) for shard in self.manifest["shards"] for clip in shard["clips"])

    def cameras(self) -> tuple[str, ...]:
        """The cameras that `data.cameras` names, or the first that all clips with cameras have."""
        rigs = list(dict.fromkeys(tuple(clip["cameras"]) for _, clip in self._entries() if clip["cameras"]))
        known = list(dict.fromkeys(name for rig in rigs for name in rig))
        wanted = self.options.cameras
        if isinstance(wanted, int):
            return tuple(([name for name in known if all(name in rig for rig in rigs)] or known[:1])[:wanted])
        for name in wanted:
            if name not in known:
                raise UserError(f"data.cameras: {self.options.path} has no camera {name!r}. It has {known}.")
        return tuple(wanted)

    def marks_left_out(self, windows: Windows, split: str) -> Windows:
        """The marks that lack the history or the future to be among these windows. Their futures are not real."""
        lenient = copy.copy(self)
        lenient.options = replace(self.options, history_s=0, stop_and_go=False)
        every = lenient.windows(replace(windows.spec, steps=0), split, "marks")
        every.spec = windows.spec
        marked = np.array([clip["marks"] is not None for _, clip in self._entries()])
        return every.subset(marked[every.clips] & ~every.among(windows) & (not self.options.stop_and_go))

    @without_gc()
    def windows(self, spec: WindowSpec, split: str, select: Literal["marks", "grid"]) -> Windows:
        options = self.options
        spec = replace(spec, command=options.command)
        reach = max(spec.history_s, spec.horizon_s, options.history_s)
        lacking: Counter[str] = Counter()
        fit: dict[int, ClipEntry] = {}
        for number, (clip_split, clip) in enumerate(self._entries()):
            if (
                why := f"are not in the {split} split"
                if split not in ("all", clip_split)
                else _unfit(clip, spec, options)
            ):
                lacking[why] += 1
            elif reach > self.manifest["overlap_s"] and clip["owns"] != [None, None]:
                raise UserError(
                    f"{options.path}: drive {clip['drive']!r} was cut into clips that overlap by "
                    f"{self.manifest['overlap_s']:g} s. Import it again with overlap_s={math.ceil(reach)}."
                )
            else:
                fit[number] = clip
        entries = list(fit.values())
        clips, times = list_moments(entries, spec, options, grid=select == "grid")
        long_enough = np.count_nonzero(np.bincount(clips))
        too_short = f"lack {options.history_s:g} s of history (data.history_s) and {spec.horizon_s:g} s of future"
        lacking += Counter({too_short: len(fit) - long_enough, "never stop and go (data.stop_and_go)": long_enough})
        if options.stop_and_go:
            kept = stops_and_goes(entries, clips, times, spec.horizon_s)
            clips, times = clips[kept], times[kept]
        windows = Windows(self.dataset, spec, np.array(list(fit), int)[clips], times)
        windows.tokens = self.tokens
        # Said only if there is no window, when every clip has one of these causes.
        causes = "; ".join(f"{count} {why}" for why, count in lacking.most_common())
        windows.why_none = f"{options.path} has no usable window in split {split}. Of its clips, {causes}."
        if any("split" in why for why in lacking):
            windows.why_none += " data.split=all uses every split."
        return windows


def _unfit(clip: ClipEntry, spec: WindowSpec, options: DataOptions) -> str:
    if options.scenarios and clip["scenario"] not in options.scenarios:
        return "are of other scenarios (data.scenarios)"
    if spec.bev and not {"map", "agents"} <= set(clip["has"]):
        return "have no map and agents to draw a BEV from"
    return next((f"have no camera {name!r}" for name in spec.cameras if name not in clip["cameras"]), "")
