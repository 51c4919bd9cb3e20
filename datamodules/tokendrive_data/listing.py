"""Which moments of which clips make windows, worked out from the manifest for all clips at once."""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from tokendrive_data.clip import EPS
from tokendrive_data.geometry import MIN_STOP_S
from tokendrive_data.manifest import ClipEntry
from tokendrive_data.options import DataOptions
from tokendrive_data.window import WindowSpec

STALE_S = 0.09  # a camera may run a little ahead of the poses, so its last frame serves for this long


def moment_keys(clips: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Integers that order windows by clip and then by millisecond."""
    return (clips.astype(np.int64) << 36) + np.rint(times * 1000).astype(np.int64)


def _table(rows_of_clips: Iterable[Sequence], width: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's clip, and the rows' columns, with NaN for None."""
    lists = list(rows_of_clips)
    columns = np.array(list(chain.from_iterable(lists)), float).reshape(-1, width).T
    return np.repeat(np.arange(len(lists)), [len(rows) for rows in lists]), columns


def _ranges(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every range(start, end) in turn: which range each value is of, and the values."""
    counts = np.maximum(ends - starts, 0).astype(np.int64)
    which = np.repeat(np.arange(len(counts)), counts)
    return which, np.arange(len(which)) + (starts - counts.cumsum() + counts)[which]


def _join(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of every pair that has one clip. `right` is in order."""
    return _ranges(np.searchsorted(right, left), np.searchsorted(right, left, side="right"))


def _usable(entries: Sequence[ClipEntry], spec: WindowSpec, history_s: float) -> tuple[np.ndarray, ...]:
    """The stretches in which every sensor that the model reads has its history and its future, without a gap."""
    clips, (start, end) = _table(([entry["owns"]] for entry in entries), 2)
    start, end = np.nan_to_num(start, nan=-np.inf) - EPS, np.nan_to_num(end, nan=np.inf) - 2 * EPS
    sensors = [([entry["poses"] for entry in entries], spec.horizon_s)]
    frames_s = max(spec.future_frame_times, default=0) - STALE_S
    sensors += [([entry["cameras"][name] for entry in entries], frames_s) for name in spec.cameras]
    for spans, future_s in sensors:
        owners, (first, last) = _table(spans, 2)
        after_gap = np.diff(owners, prepend=-1) == 0  # there, reading further back would cross it
        first = first + np.where(after_gap, max(history_s, spec.history_s), history_s)
        i, j = _join(clips, owners)
        start, end = np.maximum(start[i], first[j] - EPS), np.minimum(end[i], last[j] - future_s + EPS)
        clips, start, end = (column[start <= end] for column in (clips[i], start, end))
    return clips, start, end


def list_moments(
    entries: Sequence[ClipEntry], spec: WindowSpec, options: DataOptions, grid: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each window's place in `entries` and its time: the marks, and the grid if it is asked for or a clip has none."""
    clips, start, end = _usable(entries, spec, options.history_s)
    marked, (marks,) = _table((list((entry["marks"] or {}).values()) for entry in entries), 1)
    i, j = _join(marked, clips)
    i = i[(start[j] <= marks[i]) & (marks[i] <= end[j])]
    stride = np.maximum(options.stride_s, [entry["pose_step"] for entry in entries])[clips]
    gridded = np.array([grid or entry["marks"] is None for entry in entries], bool)[clips]
    stretch, tick = _ranges(np.ceil(start / stride), np.where(gridded, np.floor(end / stride) + 1, -np.inf))
    clips, times = np.r_[marked[i], clips[stretch]], np.r_[marks[i], tick * stride[stretch]]
    kept = np.unique(moment_keys(clips, times), return_index=True)[1]  # where both fall together, the mark stays
    return clips[kept], times[kept]


def stops_and_goes(entries: Sequence[ClipEntry], clips: np.ndarray, times: np.ndarray, horizon_s: float) -> np.ndarray:
    """The numbers of the windows whose future holds a stop, and a move-off after it."""
    owners, (start, end, off) = _table((entry["stops"] for entry in entries), 3)
    i, j = _join(clips, owners)
    stopped_s = end[j] - np.maximum(start[j], times[i])
    return np.unique(i[(stopped_s >= MIN_STOP_S - EPS) & (off[j] <= times[i] + horizon_s + EPS)])
