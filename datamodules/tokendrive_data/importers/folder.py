"""Users' own drives: a folder with `poses.csv` and, per camera, a folder of images or a video."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from pathlib import Path, PureWindowsPath

import numpy as np

from tokendrive_data.build import UNFINISHED, Job, Skip
from tokendrive_data.clip import SPLITS, Body, Camera, Clip
from tokendrive_data.errors import UserError
from tokendrive_data.importers.common import ImportOptions, reading
from tokendrive_data.importers.frames import image_camera, video_camera, video_times
from tokendrive_data.importers.pose_table import read_poses
from tokendrive_data.importers.table import Table

IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
VIDEOS = (".mp4", ".mov", ".mkv", ".avi", ".webm", ".m4v", ".mts", ".ts")
POSES = "poses.csv"


@dataclass
class Options(ImportOptions):
    check_motion: bool = field(default=True, compare=False)  # refuse motion that suggests a wrong unit or yaw
    front_m: float = Body.front  # the car's extent around its pose
    rear_m: float = Body.rear
    width_m: float = Body.width

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.front_m + self.rear_m <= 0 or self.width_m <= 0:
            raise UserError("front_m + rear_m and width_m must be above 0")


def find_drives(source: Path, options: Options) -> dict[str, Job]:
    drives = {source.resolve().name: (source, "")} if POSES in _entries(source) else dict(_subfolders(source))
    if not any(POSES in _entries(folder) for folder, _ in drives.values()):
        raise UserError(f"{source} has no {POSES}, and neither has any folder in it. Name a drive or a folder of them.")
    if options.cameras:
        options.pick(sorted({name for folder, _ in drives.values() for name in _cameras(folder)}))
    return {name: partial(_read, name, folder, split, options) for name, (folder, split) in drives.items()}


def _visible(folder: Path) -> list[Path]:
    with reading(folder):
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _entries(folder: Path) -> dict[str, Path]:
    """What a folder holds, by name in lower case."""
    return {path.name.lower(): path for path in _visible(folder)}


def _subfolders(source: Path, split: str = "") -> Iterator[tuple[str, tuple[Path, str]]]:
    for path in _visible(source):
        if (key := path.name.lower()) in SPLITS and not split and path.is_dir() and POSES not in _entries(path):
            yield from _subfolders(path, key)
        elif path.is_dir() and not (path / UNFINISHED).exists():  # the dataset itself may be written in here
            yield f"{split}/{path.name}".lstrip("/"), (path, split)


def _images(folder: Path) -> list[Path]:
    """In natural order: frame_2 before frame_10, and 0.25 before 0.5."""

    def key(path: Path) -> list[str | Decimal]:
        return [
            Decimal(part) if k % 2 else part for k, part in enumerate(re.split(r"(\d+(?:\.\d+)?)", path.stem.lower()))
        ]

    return sorted((path for path in _visible(folder) if path.suffix.lower() in IMAGES), key=key)


def _cameras(folder: Path) -> dict[str, Path]:
    cameras: dict[str, Path] = {}
    for path in _visible(folder):
        if _images(path) if path.is_dir() else path.suffix.lower() in VIDEOS:
            if cameras.setdefault(name := path.name if path.is_dir() else path.stem, path) != path:
                raise UserError(f"both {cameras[name]} and {path} are the camera {name!r}. Rename or move one.")
        elif path.is_dir() and any(file.suffix.lower() in IMAGES + VIDEOS for file in path.glob("*/[!.]*")):
            raise UserError(f"{path} holds folders of frames. Put each camera's folder beside {POSES}.")
    return dict(sorted(cameras.items(), key=lambda camera: "front" not in camera[0].lower()))  # models take the first


def _read(name: str, folder: Path, split: str, options: Options) -> Iterator[Clip]:
    entries = _entries(folder)
    if POSES not in entries:
        raise Skip(f"no {POSES}")
    start, times, poses = read_poses(entries[POSES], options.check_motion)
    clip = Clip(name, times, poses, split=split, body=Body(options.front_m, options.rear_m, options.width_m))
    cameras = _cameras(folder)
    for camera in cameras if options.cameras is None else filter(cameras.__contains__, options.cameras):
        if found := _read_camera(cameras[camera], entries, camera.lower(), start, times, options):
            clip.cameras[camera] = found
    yield clip


def _read_camera(
    path: Path, entries: dict[str, Path], name: str, start: Decimal, pose_times: np.ndarray, options: Options
) -> Camera | None:
    calibration = _calibration(entries.get(f"{name}.json"))
    if (listing := entries.get(f"{name}.csv")) is None:
        if not path.is_dir():
            return video_camera(video_times(path), path, options, *calibration)
        images = _images(path)
        return image_camera(pose_times[_pair(images, len(pose_times), entries[POSES])], images, options, *calibration)

    table = Table(listing, ("time",))
    times = np.array([time - start for time in table.seconds()], float)
    names = table.columns["file"].cells if "file" in table.columns else [""] * len(times)
    rows = table.order(times, np.array(names)[:, None])
    times = times[rows]
    if times[0] > pose_times[-1] or times[-1] < 0:
        raise UserError(
            f"{listing}: the frames run from {times[0]:g} to {times[-1]:g} s after the first pose, so they miss the "
            f"drive's {pose_times[-1]:g} s. Give them the clock and unit of {POSES}."
        )
    if not path.is_dir():
        return video_camera(times, path, options, *calibration)
    images = _images(path)
    if "file" not in table.columns:
        return image_camera(times[_pair(images, len(times), listing)], images, options, *calibration)
    files = [path / PureWindowsPath(names[row]).name for row in rows]
    if set(files).isdisjoint(images):
        raise table.fault(0, "file", f"but no listed file is in {path}. List names such as {images[0].name}.")
    return image_camera(times, files, options, *calibration)


def _pair(images: list[Path], rows: int, table: Path) -> np.ndarray:
    """Each image's row: by order, or by the numbers in their names where these show which frames were dropped."""
    if len(images) == rows:
        return np.arange(rows)
    numbers = [int(match[1]) for image in images if (match := re.search(r"(\d+)\D*$", image.stem))]
    if len(numbers) == len(images) and numbers == sorted(set(numbers)) and numbers[-1] - numbers[0] + 1 == rows:
        return np.array([number - numbers[0] for number in numbers])
    folder = images[0].parent
    raise UserError(
        f"{folder} has {len(images)} images, but {table} has {rows} times. "
        f"List the images in {folder.name}.csv, with the columns time and file."
    )


def _calibration(file: Path | None) -> tuple[np.ndarray | None, np.ndarray | None]:
    if file is None:
        return None, None
    with reading(file):
        values = json.loads(file.read_bytes())
        matrices = (
            np.array(values["intrinsics"], float).reshape(3, 3),
            np.array(values["extrinsics"], float).reshape(4, 4),
        )
        if not all(np.isfinite(matrix).all() for matrix in matrices):
            raise ValueError("its matrices must be finite")
    return matrices
