"""Images and videos become a camera: thinned, shrunk and encoded once, and kept on disk until they are written."""

import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from tokendrive_data.clip import Camera
from tokendrive_data.errors import UserError
from tokendrive_data.images import encode_jpeg, resize
from tokendrive_data.importers.common import ImportOptions, reading

Size = tuple[int, int]
Frame = tuple[object, Size, np.ndarray]  # where it came from, its full size, and its RGB pixels, perhaps shrunk already


class _Spool(Sequence[bytes]):
    """Frames in a nameless temporary file, so that a long drive takes no more memory than a short one."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = [0]

    def append(self, data: bytes) -> None:
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise UserError(
                f"cannot write to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR elsewhere."
            ) from None
        self._ends.append(self._ends[-1] + len(data))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> bytes:  # type: ignore[override]
        index = range(len(self))[index]
        return os.pread(self._file.fileno(), self._ends[index + 1] - self._ends[index], self._ends[index])


def image_camera(
    times: np.ndarray,
    files: Sequence[Path],
    options: ImportOptions,
    intrinsics: np.ndarray | None = None,
    extrinsics: np.ndarray | None = None,
) -> Camera | None:
    """The camera of those `files` that exist, or None if none does."""
    rows = np.flatnonzero([file.exists() for file in files])
    if not len(rows):
        return None
    rows = rows[_thin(times[rows], options.fps)]
    frames = (_read_image(files[row], options.max_size) for row in rows)
    return _store(Camera(times[rows], [], intrinsics, extrinsics), frames, options.max_size)


def video_times(video: Path) -> np.ndarray:
    """Each frame's seconds from the first, by the container's own timestamps."""
    import av

    with reading(video), av.open(str(video.absolute())) as container:
        stream = container.streams.video[0]
        stamps = sorted(p.pts for p in container.demux(stream) if p.pts is not None and not p.is_discard)
        return (np.array(stamps) - stamps[0]) * float(stream.time_base or 0)


def video_camera(
    times: np.ndarray,
    video: Path | IO[bytes],
    options: ImportOptions,
    intrinsics: np.ndarray | None = None,
    extrinsics: np.ndarray | None = None,
) -> Camera:
    """`times` has a time for every frame of the video."""
    kept = _thin(times, options.fps)
    frames = _read_video(video, kept, options.max_size)
    return _store(Camera(times[kept], [], intrinsics, extrinsics), frames, options.max_size)


def _thin(times: np.ndarray, fps: float) -> np.ndarray:
    """Which frames to keep: the nearest to each tick at `fps`."""
    if not fps or len(times) < 2:
        return np.ones(len(times), bool)
    ticks = np.floor((times - times[0] + np.median(np.diff(times)) / 2) * fps)
    return np.diff(ticks, prepend=-1) > 0


def _fit(size: Size, max_size: int) -> Size:
    scale = min(1, max_size / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _read_image(file: Path, max_size: int) -> Frame:
    with reading(file), Image.open(file) as image:
        width, height = image.size
        sideways = image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        image.draft("RGB", _fit(image.size, max_size))
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            rgb = np.repeat((np.asarray(image) >> 8).astype(np.uint8)[..., None], 3, -1)
        else:
            rgb = np.asarray(image.convert("RGB"))
        return file, (height, width) if sideways else (width, height), rgb


def _read_video(video: Path | IO[bytes], kept: np.ndarray, max_size: int) -> Iterator[Frame]:
    import av

    # FFmpeg would take a relative path's "12:00" for a protocol.
    name, source = (str(video), str(video.absolute())) if isinstance(video, Path) else (video.name, video)
    scaler = av.video.reformatter.VideoReformatter()  # PyAV's shared one hangs in a worker forked after it was used
    count = 0
    with reading(name), av.open(source, "r") as container:
        for count, frame in enumerate(container.decode(video=0), 1):
            if frame.is_corrupt:
                raise ValueError(f"frame {count} is corrupt")
            if count <= len(kept) and kept[count - 1]:
                size = frame.width, frame.height
                width, height = _fit(size, max_size)
                rgb = scaler.reformat(frame, width, height, "rgb24", interpolation="AREA").to_ndarray()
                turns = round(frame.rotation / 90)
                yield name, (size[1], size[0]) if turns % 2 else size, np.rot90(rgb, turns)
    if count != len(kept):
        raise UserError(f"{name} has {count} frames but {len(kept)} frame times. It needs one time for each frame.")


def _store(camera: Camera, frames: Iterable[Frame], max_size: int) -> Camera:
    spool = _Spool()
    for where, size, rgb in frames:
        if not spool:
            full, stored = size, _fit(size, max_size)
        elif size != full:
            raise UserError(f"{where} is {size[0]}x{size[1]}, but the camera's first frame is {full[0]}x{full[1]}.")
        spool.append(encode_jpeg(resize(rgb, *stored)))
    if camera.intrinsics is None:
        return replace(camera, frames=spool)
    x, y = np.divide(stored, full)
    shrink = np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])  # pixel centres are at whole numbers
    return replace(camera, frames=spool, intrinsics=shrink @ camera.intrinsics)
