"""Writing a file so that a kill or a full disk never damages the one before it, and reading one that has a version."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from tokendrive_data.errors import UserError, require_format


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, flush to the disk, then rename over it."""
    part = path.with_name(path.name + ".part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with part.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        part.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Free some space or mend the permissions.") from error
    finally:
        with suppress(OSError):
            part.unlink()


def write_bytes(path: Path, data: bytes) -> None:
    with atomic_write(path) as file:
        file.write(data)


def parse_versioned(data: bytes, path: object, kind: str, version: int, mend: str) -> Any:
    """The JSON object that was read from `path`, which must have this `format_version`."""
    try:
        values = json.loads(data)
        found = values["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error!r}). {mend}") from None
    require_format(path, kind, found, version)
    return values


def read_versioned(path: Path, kind: str, version: int, mend: str) -> Any:
    try:
        return parse_versioned(path.read_bytes(), path, kind, version, mend)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. {mend}") from None


def strict_json(value: Any, indent: int | None = None) -> str:
    """With null for NaN and infinity, which every JSON reader accepts."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent)
