import math
from datetime import datetime, timedelta

import numpy as np
import pytest
from drives import arc

from tokendrive_data.errors import UserError
from tokendrive_data.geometry import wrap
from tokendrive_data.importers.pose_table import read_poses

T = np.arange(50) / 10
POSES = arc(T, heading=2.8)  # its yaw passes pi
X, Y, YAW = POSES.T
TENTHS = np.arange(50)


def csv(header="time,x,y,yaw", *columns):
    return (
        "\n".join([header, *(",".join(map(str, row)) for row in zip(*columns or (T, X, Y, YAW), strict=True))]) + "\n"
    )


def dates(form):
    return [(datetime(2024, 2, 29, 23, 59, 58) + timedelta(seconds=time)).strftime(form) for time in T]


def read(tmp_path, text, check_motion=True):
    (tmp_path / "poses.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return read_poses(tmp_path / "poses.csv", check_motion)[1:]


HEADER, *ROWS = csv().splitlines()
SAME = {
    "semicolons and decimal commas": csv().replace(",", ";").replace(".", ","),
    "tabs": csv().replace(",", "\t"),
    "aligned with spaces": "# " + csv().replace(",", "   "),
    "Windows": "\ufeff" + csv("Time, X, Y, YAW").replace("\n", "\r\n"),
    "blank rows": csv().replace("\n", "\n\n,,,\n"),
    "title": "Drive 7: time, x, y, yaw\n\n" + csv(),
    "comment and header again": "\n".join([HEADER, *ROWS[:9], "# restart", HEADER, *ROWS[9:]]),
    "extra columns": csv("note,yaw,x_speed,x,y,heading,time", ['"a,\nb"'] * 50, YAW, T, X, Y, T, T),
    "units": csv("Time (ms),posX [cm],y_m,yaw_deg", 100 * TENTHS, 100 * X, Y, np.degrees(YAW)),
    "quaternion": csv("t,x,y,qx,qy,qz,qw", T, X, Y, 0 * T, 0 * T, np.sin(YAW / 2), np.cos(YAW / 2)),
    "wrapped yaw": csv("t,x,y,heading", T, X, Y, wrap(YAW)),
    "epoch seconds": csv(HEADER, 1700000000 + T, X, Y, YAW),
    "epoch milliseconds": csv(HEADER, 1700000000123 + 100 * TENTHS, X, Y, YAW),
    "epoch nanoseconds": csv(HEADER, 1700000000123456789 + 10**8 * TENTHS, X, Y, YAW),
    "dates": csv(HEADER, dates("%Y-%m-%d %H:%M:%S.%f"), X, Y, YAW),
    "dates with a zone": csv(HEADER, dates("%Y/%m/%dT%H:%M:%S.%f+02:00"), X, Y, YAW),
    "times of day": csv(HEADER, [f"12:00:{time:04.1f}" for time in T], X, Y, YAW),
    "unsorted and repeated": "\n".join([HEADER, *ROWS[::-1], *ROWS[5:9]]),
}
REFUSED = {
    "line 5: x is 'nan'": csv(HEADER, T, np.where(TENTHS == 3, np.nan, X), Y, YAW),
    "line 2: time is '#DIV/0!'": csv().replace("\n0.0,", "\n#DIV/0!,"),
    "line 52 has 2 cells": csv() + "5.0,1",
    "line 2 has 8 cells": csv().replace(".", ","),
    "x is '1,000'": "time\tx\ty\tyaw\n0\t1,000\t0\t0\n1\t1,008\t0\t0",
    "as on line 2, but the rows differ": csv(HEADER, T.astype(int), X, Y, YAW),
    "not a number or a date": csv(HEADER, dates("%d/%m/%Y %H:%M:%S.%f"), X, Y, YAW),
    "over an hour after line 2": csv(HEADER, np.r_[0, 1700000000 + T[1:]], X, Y, YAW),
    "100 seconds apart. Name its unit": csv(HEADER, 100 * TENTHS, X, Y, YAW),
    "without passing 0.008 m/s": csv(HEADER, np.arange(2000), *arc(np.arange(2000) / 1000).T),
    "often moves at 8000 m/s": csv(HEADER, T, 1000 * X, 1000 * Y, YAW),
    "longitude and latitude": csv(HEADER, T, 8.4 + X / 73000, 49 + Y / 111000, YAW),
    "looks like degrees: name": csv(HEADER, T, X, Y, np.degrees(YAW)),
    "off the direction of travel. It looks like degrees": csv(HEADER, T, *(arc(T, radius=1e4) * [1, 1, 57.3]).T),
    "reaches 90. It looks like degrees": csv(HEADER, T, 0 * T, 0 * T, 90 + 0 * T),
    "looks like radians": csv("time,x,y,yaw_deg"),
    "or y points right": csv(HEADER, T, X, -Y, YAW),
    "looks clockwise from north": csv(HEADER, T, X, Y, math.pi / 2 - YAW),
    "degrees clockwise from north": csv(HEADER, T, X, Y, 90 - np.degrees(YAW)),
    "points backwards": csv(HEADER, T, X, Y, YAW - math.pi),
    "57 degrees off the direction of travel": csv(HEADER, T, X, Y, YAW + 1),
    "not of length 1": csv("t,x,y,qx,qy,qz,qw", T, X, Y, *[0 * T] * 4),
    "both 't' and 'timestamp' could be the time": csv("t,timestamp,x,y,yaw", T, T, X, Y, YAW),
    "needs a column yaw_rad": csv("time,x,y,z"),
    "needs a header": "\n".join(ROWS),
    "no rows": HEADER,
    "two times": "\n".join([HEADER, ROWS[0]]),
    "not UTF-8": csv().encode("utf-16"),
    "not valid CSV after line 1": csv("time,x,y,yaw,note", T, X, Y, YAW, ['"a'] + [""] * 49),
}


@pytest.mark.parametrize("form", SAME)
def test_a_file_saved_another_way_gives_the_same_poses(tmp_path, form):
    times, poses = read(tmp_path, SAME[form])
    np.testing.assert_allclose(times, T, atol=1e-12)
    np.testing.assert_allclose(np.c_[poses[:, :2] - POSES[:, :2], wrap(poses[:, 2] - YAW)], 0, atol=1e-9)


@pytest.mark.parametrize("cause", REFUSED)
def test_a_doubtful_file_is_refused_with_its_cause(tmp_path, cause):
    with pytest.raises(UserError, match=r"poses.csv") as error:
        read(tmp_path, REFUSED[cause])
    assert cause in str(error.value)


def test_utm_coordinates_keep_their_millimetres(tmp_path):
    _, poses = read(tmp_path, csv("time,easting,northing,yaw", T, X + 664000, Y + 3998000, YAW))
    np.testing.assert_allclose(poses - [664000, 3998000, 0], POSES, atol=1e-8)


def test_a_drive_that_only_reverses_imports_when_vouched_for(tmp_path):
    np.testing.assert_allclose(read(tmp_path, REFUSED["points backwards"], check_motion=False)[1][:, 2], YAW - math.pi)


def test_noisy_true_drives_are_never_refused(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(100):
        times = np.arange(0, 20, rng.choice([0.05, 0.1, 0.5, 1]))
        along = np.minimum(times, rng.uniform(0, 30)) - 1.3 * np.maximum(times - 17, 0)  # it stops, then reverses
        heading = rng.choice([0, rng.uniform(-3, 3)])
        poses = arc(along + 3, rng.uniform(0, 20), rng.choice([-1, 1]) * 10 ** rng.uniform(1.5, 4), heading)
        poses += rng.normal(0, [0.02, 0.02, 0.005], poses.shape)
        if (np.diff(along) > 0).sum() > 1.5 * (np.diff(along) < 0).sum():
            np.testing.assert_allclose(read(tmp_path, csv(HEADER, times, *poses.T))[1], poses)
