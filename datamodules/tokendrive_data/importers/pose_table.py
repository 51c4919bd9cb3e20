"""A user's `poses.csv`, refused where its units or its yaw cannot be what they seem."""

import math
from decimal import Decimal
from pathlib import Path

import numpy as np

from tokendrive_data.errors import UserError
from tokendrive_data.importers.common import planar, transforms
from tokendrive_data.importers.table import Table
from tokendrive_data.motion import MAX_SPEED, yaw_error

QUATERNION = ("qw", "qx", "qy", "qz")
MAX_YAW_ERROR = math.radians(15)
SURE_YAW_ERROR = math.radians(2)  # above this, another reading of the yaw that fits far better is taken for the truth
MAX_GAP_S = 3600.0


def read_poses(file: Path, check_motion: bool) -> tuple[Decimal, np.ndarray, np.ndarray]:
    """The first time on the file's own clock, the seconds from it, and the poses."""
    table = Table(file, ("time", "x", "y"))
    if "yaw" in table.columns:
        yaw = table.numbers("yaw")
    elif all(name in table.columns for name in QUATERNION):
        quaternions = np.stack([table.numbers(name) for name in QUATERNION], -1)
        if len(bad := np.flatnonzero(abs(np.linalg.norm(quaternions, axis=1) - 1) > 0.05)):
            raise table.fault(bad[0], "qw", "and the row's quaternion is not of length 1. Mend or remove the row.")
        yaw = planar(transforms(quaternions, np.zeros(3)))[:, 2]
    else:
        raise UserError(f"{file} needs a column yaw_rad or yaw_deg, or the columns {', '.join(QUATERNION)}.")
    clock = table.seconds()
    start = min(clock)
    times = np.array([time - start for time in clock], float)
    poses = np.stack([table.numbers("x"), table.numbers("y"), yaw], -1)
    rows = table.order(times, poses)
    times, poses = times[rows], poses[rows]
    if len(times) < 2:
        raise UserError(f"{file} needs poses at two times or more.")
    if np.diff(times).max() > MAX_GAP_S:
        before = int(np.diff(times).argmax())
        why = f"over an hour after line {table.lines[rows[before]]}. Mend one, or make two drives."
        raise table.fault(rows[before + 1], "time", why)
    if check_motion:
        marked = "yaw" not in table.columns or table.columns["yaw"].scale is not None
        if fault := _scale_fault(times, poses) or _yaw_fault(times, poses, marked):
            raise UserError(f"{file}: {fault} If the file is right, set check_motion=false.")
    return start, times, poses


def _scale_fault(times: np.ndarray, poses: np.ndarray) -> str | None:
    speeds = np.hypot(*np.diff(poses[:, :2], axis=0).T) / np.diff(times)
    extent = np.hypot(*np.ptp(poses[:, :2], axis=0))
    mend = "Name the units in the header, as in time_ms or x_cm."
    if np.quantile(speeds, 0.75) > 2 * MAX_SPEED:
        return f"the car often moves at {np.quantile(speeds, 0.75):.0f} m/s. {mend}"
    if extent > 5 and speeds.max() < 0.1:
        return f"the car covers {extent:.0f} m without passing {speeds.max():.2g} m/s. {mend}"
    could_be_degrees = 1 < abs(poses[:, :2]).max() <= 180 and 2e-4 < extent < 0.1
    if could_be_degrees and speeds.max() < 1e-3 and speeds @ np.diff(times) < 3 * extent:
        return "x and y look like longitude and latitude. Project them to metres, such as UTM."
    return None


def _yaw_fault(times: np.ndarray, poses: np.ndarray, marked: bool) -> str | None:
    yaw = poses[:, 2]
    error = yaw_error(times, poses)
    in_degrees = "It looks like degrees: name the column yaw_deg."
    if math.isnan(error):
        return None if marked or abs(yaw).max() <= math.tau else f"the yaw reaches {abs(yaw).max():.0f}. {in_degrees}"
    compass = "clockwise from north, or x and y are swapped. It must run anticlockwise from the x axis."
    readings = {
        "It looks clockwise, or y points right. It must run anticlockwise, with y to the left of x.": -yaw,
        f"It looks {compass}": math.pi / 2 - yaw,
        "It points backwards.": yaw + math.pi,
        f"It looks like degrees {compass}": math.pi / 2 - np.radians(yaw),
        "It looks like radians: name the column yaw_rad.": np.degrees(yaw),
    }
    if not marked or error > MAX_YAW_ERROR:
        readings[in_degrees] = np.radians(yaw)
    best, hint = min((yaw_error(times, np.c_[poses[:, :2], other]), hint) for hint, other in readings.items())
    if best > error / 4:
        hint = ""
    if error > MAX_YAW_ERROR or (hint and error > SURE_YAW_ERROR):
        hint = hint or "It must run anticlockwise from the x axis."
        return f"the yaw is {math.degrees(error):.0f} degrees off the direction of travel. {hint}"
    return None
