import numpy as np
import pytest
import shapely

from tokendrive_data.bev import BevSpec, Cell, Surroundings
from tokendrive_data.clip import Agents, Kind, RoadMap
from tokendrive_data.geometry import box_corners, to_world

SPEC = BevSpec((40, 60), 0.5, 10.0)


def sightings(*rows):
    """Each row is a time, a track, x, y and a kind."""
    times, tracks, x, y, kinds = map(np.array, zip(*rows, strict=True))
    sizes = np.where(kinds[:, None] == Kind.VEHICLE, [4.0, 2.0, 1.5], 0.2)
    return Agents(times, tracks, np.stack([x, y, 0 * x], 1).astype(float), sizes, kinds)


def test_forward_is_up_and_left_is_left():
    agents = sightings((0.0, 0, 10, 5, Kind.VEHICLE), (0.0, 1, -4.7, -3.2, Kind.PEDESTRIAN))
    raster = Surroundings(None, agents).raster(SPEC, 0.0, np.zeros(3))
    expected = np.zeros((60, 40), np.uint8)
    expected[16:24, 8:12], expected[49, 26] = Cell.VEHICLE, Cell.PEDESTRIAN  # smaller than a cell, and still there
    assert np.array_equal(raster, expected)


@pytest.mark.parametrize("seed", range(5))
def test_a_cell_is_road_where_shapely_finds_its_centre_on_the_road(seed):
    rng = np.random.default_rng(seed)
    pose = np.r_[rng.uniform(4e5, 5e6, 2), rng.uniform(-3, 3)]
    roads = list(box_corners(to_world(pose, rng.uniform(-9, 9, (3, 3))), np.array([20, 12, 300]), 7.0))
    raster = Surroundings(RoadMap(drivable=roads)).raster(SPEC, 0.0, pose)
    rows, columns = np.mgrid[:60, :40] + 0.5
    centres = shapely.points(to_world(pose, np.stack([20 - rows / 2, 10 - columns / 2], -1)))
    road = shapely.union_all(shapely.polygons(roads))
    clear = shapely.distance(road.boundary, centres) > 0.15
    assert np.array_equal((raster == Cell.ROAD)[clear], shapely.contains(road, centres)[clear])


def test_a_road_user_is_drawn_where_it_was_last_seen_and_never_where_it_will_be():
    def drawn(time, *rows):
        raster = Surroundings(None, sightings(*rows)).raster(SPEC, time, np.zeros(3))
        return np.flatnonzero(raster.any(1)).tolist()

    track = [(time, 0, 10 * time, 0, Kind.VEHICLE) for time in (0.0, 0.5, 1.0)]
    assert drawn(0.9, *track) == drawn(0.5, *track[:2]) == list(range(26, 34))
    assert drawn(-0.1, *track) == drawn(2.0, *track) == []


def test_lanes_are_the_nearest_poses_along_the_centrelines():
    north = np.array([[103.0, 46], [103, 54]])
    lanes = Surroundings(RoadMap(centerlines=[north])).lanes(np.array([100, 50.5, np.pi / 2]))
    np.testing.assert_allclose(lanes[:4], [[x, -3, 0] for x in (0.5, -1.5, 2.5, -3.5)], atol=1e-6)
    assert np.isnan(lanes[4:]).all()
