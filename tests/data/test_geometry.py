import math

import numpy as np
import pytest
import torch

from tokendrive_data.geometry import box_corners, find_stops, interpolate, to_local, to_world, unicycle, wrap


def test_a_point_ahead_of_a_car_that_faces_north():
    origin = np.array([10.0, 20.0, math.pi / 2])
    assert to_local(origin, np.array([9.0, 25.0])) == pytest.approx([5, 1])
    assert box_corners(origin, 4.0, 2.0)[0] == pytest.approx([9, 22])


def test_to_world_undoes_to_local_in_numpy_and_torch():
    origin, poses = np.random.default_rng(0).normal(0, 50, (2, 100, 3))
    local = to_local(origin, poses)
    assert to_world(origin, local) == pytest.approx(poses)
    assert to_local(torch.tensor(origin), torch.tensor(poses)).numpy() == pytest.approx(local)


def test_wrap_keeps_pi_and_drops_minus_pi():
    assert wrap(np.array([math.pi, -math.pi, 3.5 * math.pi])) == pytest.approx([math.pi, math.pi, -math.pi / 2])


def test_the_unicycle_equals_its_equations_stepped_one_by_one():
    controls, dt = np.random.default_rng(1).normal(0, [1.0, 0.05], (64, 2)), 0.1
    x = y = yaw = 0.0
    speed, expected = 2.0, []
    for a, kappa in controls:
        speed1, yaw1 = speed + a * dt, yaw + kappa * (speed * dt + a * dt**2 / 2)
        x += dt / 2 * (speed * math.cos(yaw) + speed1 * math.cos(yaw1))
        y += dt / 2 * (speed * math.sin(yaw) + speed1 * math.sin(yaw1))
        speed, yaw = speed1, yaw1
        expected.append((x, y, yaw))
    assert unicycle(np.array(2.0), *controls.T, dt)[0] == pytest.approx(np.array(expected))


def test_yaw_interpolates_the_short_way_round():
    poses = np.array([[0, 0, 3.1], [2, 0, -3.1]])
    assert interpolate(np.array([0.0, 1.0]), poses, np.array([0.5]))[0] == pytest.approx([1, 0, math.pi])


def test_a_stop_is_at_least_half_a_second_long():
    speeds = np.repeat([3, 0, 3, 0, 0.7, 3, 0], [10, 4, 10, 8, 3, 10, 6])
    poses = np.c_[np.r_[0, speeds.cumsum() * 0.1], np.zeros((len(speeds) + 1, 2))]
    first, last = find_stops(np.arange(len(poses)) * 0.1, poses)
    assert first == pytest.approx((2.4, 3.2, 3.6))
    assert last[2] is None
