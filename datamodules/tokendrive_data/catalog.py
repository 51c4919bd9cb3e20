"""Opening a dataset, and listing its windows from the manifest alone."""

import copy
import math
from collections import Counter
from dataclasses import replace
from typing import Literal

import numpy as np

from tokendrive_data.dataset import Dataset, read_manifest, size_faults, without_gc
from tokendrive_data.errors import UserError
from tokendrive_data.listing import list_moments, stops_and_goes
from tokendrive_data.manifest import ClipEntry, Manifest, entries
from tokendrive_data.options import DataOptions
from tokendrive_data.store import open_store
from tokendrive_data.tokens import TokenShards
from tokendrive_data.window import WindowSpec
from tokendrive_data.windows import Windows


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

    def cameras(self) -> tuple[str, ...]:
        """The cameras that `data.cameras` names, or the first that all clips with cameras have."""
        rigs = list(dict.fromkeys(tuple(clip["cameras"]) for _, clip in entries(self.manifest) if clip["cameras"]))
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
        marked = np.array([clip["marks"] is not None for _, clip in entries(self.manifest)])
        return every.subset(marked[every.clips] & ~every.among(windows) & (not self.options.stop_and_go))

    @without_gc()
    def windows(self, spec: WindowSpec, split: str, select: Literal["marks", "grid"]) -> Windows:
        options = self.options
        spec = replace(spec, command=options.command)
        reach = max(spec.history_s, spec.horizon_s, options.history_s)
        lacking: Counter[str] = Counter()
        fit: dict[int, ClipEntry] = {}
        elsewhere = f"outside the {split} split"
        for number, (clip_split, clip) in enumerate(entries(self.manifest)):
            if why := _unfit(clip, spec, options) or (split not in ("all", clip_split) and elsewhere):
                lacking[why] += 1
            elif reach > self.manifest["overlap_s"] and clip["owns"] != [None, None]:
                raise UserError(
                    f"{options.path}: drive {clip['drive']!r} was cut into clips that overlap by "
                    f"{self.manifest['overlap_s']:g} s. Import it again with overlap_s={math.ceil(reach)}."
                )
            else:
                fit[number] = clip
        # Generated mistakes lie between the training clips' marks, and must not be learned.
        grid = select == "grid" and (split == "val" or not self.manifest["source"].get("mistakes"))
        clips, times = list_moments(list(fit.values()), spec, options, grid)
        long_enough = np.count_nonzero(np.bincount(clips))
        too_short = f"without {options.history_s:g} s of history (data.history_s) and {spec.horizon_s:g} s of future"
        lacking += Counter(
            {too_short: len(fit) - long_enough, "without a stop and a go (data.stop_and_go)": long_enough}
        )
        if options.stop_and_go:
            kept = stops_and_goes(list(fit.values()), clips, times, spec.horizon_s)
            clips, times = clips[kept], times[kept]
        windows = Windows(self.dataset, spec, np.array(list(fit), int)[clips], times)
        windows.tokens = self.tokens
        # Said only if there is no window, when every clip has one of these causes.
        causes = "; ".join(f"{count} {why}" for why, count in lacking.most_common())
        windows.why_none = f"{options.path} has no usable window in split {split}. Its clips: {causes}."
        if elsewhere in lacking:
            windows.why_none += " data.split=all uses every split, and an import's val_share decides them."
        return windows


def _unfit(clip: ClipEntry, spec: WindowSpec, options: DataOptions) -> str:
    if options.scenarios and clip["scenario"] not in options.scenarios:
        return "of other scenarios (data.scenarios)"
    if spec.bev and not {"map", "agents"} <= set(clip["has"]):
        return "with no map and agents to draw a BEV from (generated, nuscenes, av2 and navsim data have them)"
    missing = [name for name in spec.cameras if name not in clip["cameras"]]
    return f"with no camera {missing[0]!r} (data.cameras chooses from {list(clip['cameras'])})" if missing else ""
