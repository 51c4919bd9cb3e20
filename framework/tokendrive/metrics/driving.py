"""The driving score: NAVSIM's formula and rules, applied to the plan as written.

It is not the official PDMS, which tracks the plan with a controller and measures progress against a rule-based planner.
"""

import math

import numpy as np
import shapely

from tokendrive.metrics.comfort import is_comfortable
from tokendrive.metrics.paths import resample
from tokendrive.metrics.scene import Road, Traffic
from tokendrive_data.clip import EPS, Body, Clip, Kind
from tokendrive_data.geometry import interpolate, step_speeds, to_local, to_world

HORIZON_S, DT, STATES = 4.0, 0.1, 41
LOOK_AHEAD = np.array([0, 3, 6, 9])  # steps, for the time to collision
AHEAD, BEHIND = math.radians(30), math.radians(150)
STANDING_MPS, CREEPING_MPS = 0.05, 0.005
MIN_PROGRESS_M = 5.0


def driving_scores(clip: Clip, time: float, planned: np.ndarray, truth: np.ndarray, dt: float) -> dict[str, float]:
    """The scores that the clip allows, for ego-frame paths [steps, 3] that start at its `time`."""
    if len(planned) * dt < HORIZON_S - EPS:
        return {}
    before, origin = interpolate(clip.times, clip.poses, np.array([time - dt, time]))
    history = [to_local(origin, before)] if time - dt >= clip.times[0] - EPS else []
    ridden = np.vstack([*history, np.zeros(3), planned[: math.ceil(HORIZON_S / dt - EPS)]])
    scores = {"comfort": float(is_comfortable(ridden, dt))}
    if (road := Road.of(clip.map)) is None:
        return scores

    local = resample(planned, dt, DT * np.arange(STATES))
    poses, speeds = to_world(origin, local), step_speeds(local[1:], DT)
    scores["drivable_area"] = float(not road.off_road(clip.body.corners(poses)).any())
    if (traffic := Traffic.at(clip.agents, time + DT * np.arange(STATES + LOOK_AHEAD[-1]))) is None:
        return scores

    speeds = np.r_[speeds[0], speeds]
    scores["no_collision"] = no_collision(poses, speeds, clip.body, traffic, road)
    scores["time_to_collision"] = time_to_collision(poses, speeds, clip.body, traffic, road)
    gate = scores["no_collision"] * scores["drivable_area"]
    scores["progress"] = progress(local[-1], truth, dt, clip.body, gate)
    weighted = 5 * scores["progress"] + 5 * scores["time_to_collision"] + 2 * scores["comfort"]
    return scores | {"driving_score": gate * weighted / 12}


def no_collision(poses: np.ndarray, speeds: np.ndarray, body: Body, traffic: Traffic, road: Road) -> float:
    """0 for hitting a road user at fault, a half for an object. What is met without fault is ignored from then on."""
    corners = body.corners(poses)
    score, excused = 1.0, set()
    for step, track in traffic.contacts(corners, np.arange(len(poses))):
        if track in excused:
            continue
        static = traffic.kinds[track] == Kind.STATIC
        if step == 0 or speeds[step] <= STANDING_MPS:
            at_fault = False
        elif static or _speed(traffic.poses[track], step) <= STANDING_MPS:
            at_fault = True
        elif _bearing(poses[step], traffic.poses[track, step]) > BEHIND:
            at_fault = False
        else:
            box = shapely.Polygon(traffic.boxes(np.array(track), np.array(step)))
            at_fault = box.intersects(shapely.LineString(corners[step, [0, 3]])) or _astray(road, corners[step])
        if at_fault:
            score = min(score, 0.5 if static else 0.0)
        else:
            excused.add(track)
    return score


def time_to_collision(poses: np.ndarray, speeds: np.ndarray, body: Body, traffic: Traffic, road: Road) -> float:
    """0 if, from some state, holding speed and heading would cause a collision within 0.9 s."""
    state = np.repeat(np.arange(len(poses)), len(LOOK_AHEAD))
    ahead = np.tile(LOOK_AHEAD, len(poses))
    slid = to_world(poses[state], (speeds[state] * ahead * DT)[:, None] * np.array([1.0, 0, 0]))
    excused = set()
    for box, track in traffic.contacts(body.corners(slid), state + ahead):
        pose = poses[state[box]]
        if box == 0:
            excused.add(track)
        if track in excused or speeds[state[box]] < CREEPING_MPS:
            continue
        bearing = _bearing(pose, traffic.poses[track, state[box] + ahead[box]])
        if bearing < AHEAD or (bearing <= BEHIND and (_astray(road, body.corners(pose)) or road.in_intersection(pose))):
            return 0.0
        excused.add(track)
    return 1.0


def progress(end: np.ndarray, truth: np.ndarray, dt: float, body: Body, gate: float) -> float:
    """How far along the logged path the plan's last pose lies, as a share of how far the driver got."""
    centre = np.array([(body.front - body.rear) / 2, 0.0])
    logged = resample(truth, dt, DT * np.arange(STATES))
    driven = shapely.LineString(to_world(logged, centre))
    beyond = to_world(logged[-1], centre + np.array([MIN_PROGRESS_M, 0]))
    route = shapely.LineString([*driven.coords, beyond])
    advance = gate * route.project(shapely.Point(to_world(end, centre)))
    best = max(advance, driven.length)
    return advance / best if best > MIN_PROGRESS_M else float(gate > 0)


def _bearing(pose: np.ndarray, other: np.ndarray) -> float:
    x, y = to_local(pose, other[:2])
    return abs(math.atan2(y, x))


def _astray(road: Road, corners: np.ndarray) -> bool:
    return road.straddles(corners) or bool(road.off_road(corners))


def _speed(track: np.ndarray, step: int) -> float:
    """Over the second around `step`, since labelled boxes jitter from one step to the next."""
    seen = track[max(step - 5, 0) : step + 6, :2]
    seen = seen[~np.isnan(seen[:, 0])]
    return math.dist(seen[0], seen[-1]) / (DT * max(len(seen) - 1, 1))
