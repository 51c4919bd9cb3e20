"""Where a dataset's files live."""

import os
from pathlib import Path
from typing import BinaryIO


class Store:
    """A dataset folder on a mounted disk."""

    def __init__(self, path: str) -> None:
        self.path = str(Path(path).expanduser())

    def sizes(self) -> dict[str, int]:
        with os.scandir(self.path) as entries:
            return {entry.name: entry.stat().st_size for entry in entries if entry.is_file()}

    def open(self, name: str) -> BinaryIO:
        return Path(self.path, name).open("rb")

    def read(self, name: str, offset: int, size: int) -> bytes:
        file = os.open(f"{self.path}/{name}", os.O_RDONLY)
        try:
            return os.pread(file, size, offset)
        finally:
            os.close(file)
