"""Users' own drives: a folder with `poses.csv` and, per camera, a folder of images or a video."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from tokendrive_data.build import Job
from tokendrive_data.clip import Clip
from tokendrive_data.importers.common import ImportOptions, reading

Options = ImportOptions


def find_drives(source: Path, options: Options) -> dict[str, Job]:
    return {file.parent.name: partial(_read, file) for file in sorted(source.glob("**/poses.csv"))}


def _read(file: Path) -> Iterator[Clip]:
    with reading(file):
        rows = np.loadtxt(file, delimiter=",", skiprows=1)
    yield Clip(file.parent.name, rows[:, 0] - rows[0, 0], rows[:, 1:4])
