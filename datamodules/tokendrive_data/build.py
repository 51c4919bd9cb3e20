"""Building a dataset from importer or generator jobs: in parallel, resumably, and accounting for every job.

Jobs run in groups. Each writes its shards and then a receipt, so a build that stops loses only the groups in hand.
"""

import fcntl
import hashlib
import json
import math
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from tokendrive_data.clip import Clip
from tokendrive_data.errors import UserError
from tokendrive_data.files import write_bytes
from tokendrive_data.manifest import FORMAT_VERSION, MANIFEST, Manifest
from tokendrive_data.progress import progress
from tokendrive_data.shards import ShardWriter
from tokendrive_data.workers import in_parallel

Job = Callable[[], Iterable[Clip]]
SHARD_BYTES = 1 << 30
UNFINISHED = "unfinished"
_SHARD_FILE = re.compile(r"(?:train|val|test)-(\d{6})-\d+\.(?:tar|index\.npy)(?:\.part)?")


class Skip(Exception):
    """Raised by a job to leave all of its drives out, for the reason given."""


@dataclass
class BuildOptions:
    val_share: float = 0.1  # of the logs that have no official split
    clip_s: float = 60.0  # long drives are cut into clips of about this length...
    overlap_s: float = 12.0  # ...which overlap by this much: the longest history or horizon that they can serve
    # Settings that are not compared change no clip, so they may change when a build goes on.
    workers: int = field(default=0, compare=False)  # 0 is one per core
    skip_bad: bool = field(default=False, compare=False)  # list a faulty drive as skipped, instead of stopping

    def __post_init__(self) -> None:
        if not (0 <= self.val_share <= 1 and self.clip_s >= 1 and self.overlap_s >= 0 and self.workers >= 0):
            raise UserError("val_share must be from 0 to 1, clip_s at least 1, and overlap_s and workers at least 0")


def build_dataset(
    out: Path,
    source: str,
    jobs: Mapping[str, Job],
    options: BuildOptions,
    per_shard: int = 32,
    origin: str = "",
    title: str = "",
) -> Manifest:
    """Run the named `jobs`, at most `per_shard` to a shard, and write their clips to `out`.

    A build that stopped goes on if it has the same settings, job names and `origin`, such as the folder that it reads.
    """
    values = asdict(options)
    settings = {"name": source} | {each.name: values[each.name] for each in fields(options) if each.compare}
    items = list(jobs.items())
    size = max(1, min(per_shard, math.ceil(len(items) / 8)))
    groups = [items[start : start + size] for start in range(0, len(items), size)]
    manifest: Manifest = {
        "format_version": FORMAT_VERSION,
        "source": settings,
        "overlap_s": options.overlap_s,
        "shards": [],
        "skipped": {},
    }
    with _claim(out, json.dumps([settings, origin, size, list(jobs)])):
        names: set[str] = set()
        splits: dict[str, str] = {}
        work = in_parallel(lambda k: _write_group(out, options, k, groups[k]), len(groups), options.workers)
        with work as receipts, progress(title or source, len(items)) as update:
            for done, receipt in enumerate(receipts, 1):
                for drive, log, split in receipt["drives"]:
                    if drive in names:
                        raise UserError(f"two drives are named {drive!r}. Rename or remove one, and name a new folder.")
                    if splits.setdefault(log, split) != split:
                        raise UserError(f"log {log!r} has drives in both {splits[log]} and {split}. Give it one split.")
                    names.add(drive)
                manifest["shards"] += receipt["shards"]
                manifest["skipped"] |= receipt["skipped"]
                update(min(done * size, len(items)), "")
        if manifest["shards"]:
            write_bytes(out / MANIFEST, json.dumps(manifest, separators=(",", ":")).encode())
        shutil.rmtree(out / UNFINISHED, ignore_errors=True)
    if not manifest["shards"]:
        reasons = Counter(manifest["skipped"].values()).most_common(5)
        told = "".join(f" {count} skipped: {why.rstrip('.')}." for why, count in reasons)
        raise UserError(f"{source}: found {len(jobs)} drives and wrote none.{told}")
    return manifest


def require_unused(out: Path) -> None:
    """Refuse anything but a new or empty folder, or an unfinished build."""
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. Name a new folder.")
    if (out / MANIFEST).exists():
        raise UserError(f"{out} already holds a dataset. Name a new folder.")
    contents = (path for path in out.rglob("*") if path != out / UNFINISHED)
    if not (out / UNFINISHED / "lock").exists() and any(contents):
        raise UserError(f"{out} is not empty. Name a new folder.")


@contextmanager
def _claim(out: Path, plan: str) -> Iterator[None]:
    """Hold `out` against other builds, and clear it of what a stopped one left half done."""
    require_unused(out)
    work = out / UNFINISHED
    try:
        work.mkdir(parents=True, exist_ok=True)
        lock = (work / "lock").open("w")
    except OSError as error:
        raise UserError(f"cannot write to {out}: {error.strerror}. Name another folder.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another process is writing {out}. Wait for it, or name a new folder.") from None
        except OSError:  # Lustre can be mounted without locks
            pass
        require_unused(out)
        receipts = list(work.glob("[0-9]*.json"))
        if receipts and (work / "plan.json").read_text() != plan:
            if any(out.glob("*.tar")):
                raise UserError(
                    f"{out} holds an unfinished dataset with other settings or drives. To go on with it, undo the "
                    "change: skip_bad=true leaves out a faulty drive. Otherwise name a new folder."
                )
            for receipt in receipts:
                receipt.unlink()
        for path in out.iterdir():
            if (match := _SHARD_FILE.fullmatch(path.name)) and not (work / f"{int(match[1])}.json").exists():
                path.unlink()
        write_bytes(work / "plan.json", plan.encode())
        yield


def _draw_split(log: str, val_share: float) -> str:
    return "val" if int.from_bytes(hashlib.sha256(log.encode()).digest()[:8]) < val_share * 2**64 else "train"


def _run(job: Job, options: BuildOptions) -> list[Clip]:
    """All of a job's drives, checked before any is written."""
    try:
        drives = list(job())
        for drive in drives:
            drive.validate()
    except (UserError, OSError) as error:  # or the shard that is open would take the blame
        if options.skip_bad:
            raise Skip(error) from error
        raise UserError(f"{error}\nRun this again to go on, with skip_bad=true to leave out such drives.") from error
    if not drives:
        raise Skip("it holds no drive")
    return [replace(drive, split=drive.split or _draw_split(drive.log, options.val_share)) for drive in drives]


def _write_group(out: Path, options: BuildOptions, number: int, jobs: list[tuple[str, Job]]) -> dict[str, Any]:
    receipt = out / UNFINISHED / f"{number}.json"
    if not receipt.exists():
        writers: list[ShardWriter] = []
        current: dict[str, ShardWriter] = {}
        written, skipped = [], {}
        with ExitStack() as stack:
            for name, job in jobs:
                try:
                    drives = _run(job, options)
                except Skip as reason:
                    skipped[name] = str(reason)
                    continue
                written += [(drive.drive, drive.log, drive.split) for drive in drives]
                for clip in (clip for drive in drives for clip in drive.cut(options.clip_s, options.overlap_s)):
                    if clip.split in current and current[clip.split].size > SHARD_BYTES:
                        current.pop(clip.split).close()
                    if clip.split not in current:
                        writers.append(ShardWriter(out, f"{clip.split}-{number:06d}-{len(writers):02d}", clip.split))
                        current[clip.split] = stack.enter_context(writers[-1])
                    current[clip.split].write(clip)
        shards = sorted((writer.entry for writer in writers), key=lambda shard: shard["split"])
        write_bytes(receipt, json.dumps({"shards": shards, "drives": written, "skipped": skipped}).encode())
    return json.loads(receipt.read_bytes())
