"""Building a dataset from importer or generator jobs: in parallel, resumably, and accounting for every job."""

import hashlib
import json
import math
import multiprocessing
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tokendrive_data.clip import Clip
from tokendrive_data.errors import UserError
from tokendrive_data.files import write_bytes
from tokendrive_data.manifest import FORMAT_VERSION, MANIFEST, Manifest
from tokendrive_data.progress import track
from tokendrive_data.shards import ShardWriter

Job = Callable[[], Iterable[Clip]]  # must pickle: a module-level function or a partial of one
SHARD_BYTES = 1 << 30
UNFINISHED = "unfinished"


class Skip(Exception):
    """Raised by a job, before its first clip, to leave its drive out for the reason given."""


@dataclass
class BuildOptions:
    val_share: float = 0.1  # of the logs that have no official split
    clip_s: float = 60.0  # long drives are cut into clips of about this length...
    overlap_s: float = 12.0  # ...which overlap by this much: the longest history or horizon that they can serve
    workers: int = 0  # 0 is one per core

    def __post_init__(self) -> None:
        if not (0 <= self.val_share <= 1 and self.clip_s > 0 and self.overlap_s >= 0 and self.workers >= 0):
            raise UserError("val_share must be from 0 to 1, clip_s above 0, and overlap_s and workers at least 0")


def build_dataset(
    out: Path, source: str, jobs: Mapping[str, Job], options: BuildOptions, per_shard: int = 32
) -> Manifest:
    """Run the named `jobs`, at most `per_shard` to a shard, and write their clips to `out`."""
    settings = {"name": source, **asdict(options)}
    del settings["workers"]
    _claim(out, json.dumps([settings, list(jobs)]))
    items = list(jobs.items())
    size = max(1, min(per_shard, math.ceil(len(items) / 8)))
    groups = [items[start : start + size] for start in range(0, len(items), size)]
    workers = min(options.workers or os.cpu_count() or 1, len(groups))
    with ExitStack() as stack:
        run: Callable[..., Iterable[Any]] = map
        if workers > 1:
            pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))
            stack.callback(pool.shutdown, cancel_futures=True)
            run = pool.map
        results = run(partial(_write_group, out, options), range(len(groups)), groups)
        receipts = list(track(results, f"{source}: shards", len(groups)))
    manifest: Manifest = {
        "format_version": FORMAT_VERSION,
        "source": settings,
        "overlap_s": options.overlap_s,
        "shards": [shard for receipt in receipts for shard in receipt["shards"]],
        "skipped": {name: why for receipt in receipts for name, why in receipt["skipped"].items()},
    }
    if manifest["shards"]:
        write_bytes(out / MANIFEST, json.dumps(manifest, separators=(",", ":")).encode())
    shutil.rmtree(out / UNFINISHED)
    if not manifest["shards"]:
        reasons = "".join(f" {count} skipped: {why}." for why, count in Counter(manifest["skipped"].values()).items())
        raise UserError(f"{source}: found {len(jobs)} drives and wrote none.{reasons}")
    return manifest


def _claim(out: Path, plan: str) -> None:
    """Start in an empty folder, or go on with this same build."""
    file = out / UNFINISHED / "plan.json"
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. Name a new folder.")
    if (out / MANIFEST).exists():
        raise UserError(f"{out} already holds a dataset. Name a new folder.")
    if any(out.glob("*.tar")) and file.exists():
        if file.read_text() != plan:
            raise UserError(f"{out} holds an unfinished dataset with other settings or drives. Name a new folder.")
    elif out.exists() and not file.exists() and any(path.name != UNFINISHED for path in out.iterdir()):
        raise UserError(f"{out} is not empty. Name a new folder.")
    else:
        shutil.rmtree(out / UNFINISHED, ignore_errors=True)
        write_bytes(file, plan.encode())


def _draw_split(log: str, val_share: float) -> str:
    return "val" if int.from_bytes(hashlib.sha256(log.encode()).digest()[:8]) < val_share * 2**64 else "train"


def _write_group(out: Path, options: BuildOptions, number: int, jobs: list[tuple[str, Job]]) -> dict[str, Any]:
    receipt = out / UNFINISHED / f"{number}.json"
    if not receipt.exists():
        writers: list[ShardWriter] = []
        current: dict[str, ShardWriter] = {}
        skipped = {}
        with ExitStack() as stack:
            for name, job in jobs:
                try:
                    for drive in job():
                        drive.validate()
                        split = drive.split = drive.split or _draw_split(drive.log, options.val_share)
                        for clip in drive.cut(options.clip_s, options.overlap_s):
                            if split not in current or current[split].size > SHARD_BYTES:
                                writers.append(ShardWriter(out, f"{split}-{number:06d}-{len(writers):02d}", split))
                                current[split] = stack.enter_context(writers[-1])
                            current[split].write(clip)
                except Skip as reason:
                    skipped[name] = str(reason)
        write_bytes(receipt, json.dumps({"shards": [writer.entry for writer in writers], "skipped": skipped}).encode())
    return json.loads(receipt.read_bytes())
