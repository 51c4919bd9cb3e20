"""Driving a policy through the generated world, where each plan changes what it sees next."""

import json
import math
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tokendrive.plan import Plan
from tokendrive.video import write_video
from tokendrive_data.bev import Surroundings
from tokendrive_data.clip import Agents, Kind
from tokendrive_data.errors import UserError
from tokendrive_data.files import write_bytes
from tokendrive_data.geometry import to_world
from tokendrive_data.progress import track
from tokendrive_data.world import WorldOptions
from tokendrive_data.world.referee import FAULTS, Referee
from tokendrive_data.world.render import Renderer, check_rig
from tokendrive_data.world.replay import FPS, replay
from tokendrive_data.world.scenarios import SCENARIOS, Scene, check_scenarios, draw_pair
from tokendrive_data.world.traffic import EMERGENCY_MPS2, TICK, Controls, Traffic

if TYPE_CHECKING:
    from tokendrive.policy import Policy

FORMAT_VERSION = 1
BUILT_IN: dict[str, Controls | None] = {"expert": None, "constant-velocity": (0.0, 0.0)}
HANDOVER_S = 1.0  # the expert drives until then, and the policy watches
PREVIEW_S = 1.0
PURSUIT_S, PURSUIT_M = 0.6, 2.5  # how far along the plan it steers for: the greater of the two
STANDING_M = 0.15  # a plan that goes less far within PREVIEW_S means to stand
MAX_MPS2, MAX_CURVATURE = 4.0, 0.35
MAX_SCENES = 100_000

Row = dict[str, Any]


@dataclass
class DriveOptions:
    scenes: int = 80  # they come in twos, so an odd number is rounded up
    seed: int = 1000  # not `data generate`'s, so that the scenes are new
    scenarios: list[str] = field(default_factory=lambda: list(SCENARIOS))  # in equal shares
    width: int = WorldOptions.width  # of the frames, before the policy resizes them: those of its training data
    height: int = WorldOptions.height
    videos: int = 2  # of each scenario's first scenes
    out: str = ""  # by default the next free number in POLICY/drive
    workers: int = 0  # processes of one thread; 0 is one per core
    device: Literal["cpu", "auto"] = "cpu"  # "auto" takes a GPU if there is one, and drives in one process

    def __post_init__(self) -> None:
        if not (1 <= self.scenes <= MAX_SCENES and min(self.seed, self.videos, self.workers) >= 0):
            raise UserError(f"scenes must be from 1 to {MAX_SCENES:,}, and seed, videos and workers at least 0")
        check_scenarios(self.scenarios)
        check_rig([], self.width, self.height)


def follow(plan: Plan, speed: float) -> Controls:
    """The controls to hold until the next tick: to be where the plan is in PREVIEW_S, steering by pure pursuit."""
    if not np.isfinite(plan.poses).all():
        raise UserError("the policy planned NaN or infinite poses. Check its training run.")
    path = np.r_[0, plan.poses[:, 0] + 1j * plan.poses[:, 1]]
    # Measured along the heading, so that a standing plan's jitter does not add up to a distance.
    steps = (np.diff(path) * np.exp(-1j * plan.poses[:, 2])).real
    along = np.maximum.accumulate(np.r_[0, steps.cumsum()])
    preview = min(PREVIEW_S, plan.dt * len(steps))
    distance = float(np.interp(preview, plan.dt * np.arange(len(path)), along))
    if distance < STANDING_M:
        acceleration = -max(speed**2 / (2 * STANDING_M), 1.0)
    elif distance < speed * preview / 2:  # it stops on the way
        acceleration = -(speed**2) / (2 * distance)
    else:
        acceleration = 2 * (distance - speed * preview) / preview**2
    target = complex(np.interp(max(PURSUIT_M, PURSUIT_S * speed), along, path))
    curvature = 2 * target.imag / max(abs(target), PURSUIT_M) ** 2
    return min(max(acceleration, -EMERGENCY_MPS2), MAX_MPS2), min(max(curvature, -MAX_CURVATURE), MAX_CURVATURE)


def _surroundings(scene: Scene, time: float, poses: np.ndarray) -> Surroundings:
    """Privileged input, which only a policy that reads a BEV looks at."""
    count, sizes = len(poses), np.array([car.size for car in scene.cars])[1:]
    agents = Agents(np.full(count, time), np.arange(count), poses, sizes, np.full(count, Kind.VEHICLE))
    return Surroundings(scene.junction.map, agents, scene.stop_line)


def drive_scene(scene: Scene, driver: "Policy | str", options: DriveOptions, video: Path | None = None) -> Row:
    """Drive one scene with a policy, or with a driver named in BUILT_IN."""
    traffic, referee = Traffic(scene.cars), Referee(scene)
    cameras = () if isinstance(driver, str) else driver.spec.cameras
    stream = None if isinstance(driver, str) else driver.stream()
    renderer = Renderer(scene.scenery, cameras, options.width, options.height)
    controls, plans = None, {}
    while not referee.over:
        driving = traffic.time >= HANDOVER_S
        if isinstance(driver, str) and driving:
            controls = BUILT_IN[driver]
        elif stream is not None and traffic.steps % TICK == 0:
            poses = np.array([car.pose for car in traffic.cars])
            frames = {name: jpegs[0] for name, jpegs in renderer.film(poses[None], scene.vehicles).items()}
            around = _surroundings(scene, traffic.time, poses[1:])
            if driving:
                plan = stream.tick(traffic.time, frames, poses[0], scene.command, around=around)
                controls = follow(plan, traffic.ego.speed)
                plans[traffic.steps] = to_world(poses[0], plan.poses[:, :2])
            else:
                stream.observe(traffic.time, frames, poses[0], around)
        traffic.step(controls)
        referee.watch(traffic)
    if video:
        write_video(video, replay(referee, traffic.poses(), plans, cameras or WorldOptions().cameras), FPS)
    return {
        "scene": scene.name,
        "scenario": scene.scenario,
        "success": referee.success,
        "progress": referee.progress,
        "duration_s": round(traffic.time, 2),
        "faults": {fault: round(time, 2) for fault, time in referee.faults.items()},
    }


def drive(policy: str | Path, options: DriveOptions) -> dict[str, Any]:
    """Drive a run, an export or a built-in driver. Returns the summary, which `results.json` holds with every scene."""
    driver: Policy | str = str(policy)
    home = Path("runs", policy)
    if driver not in BUILT_IN:
        import tokendrive

        loaded = driver = tokendrive.Policy.load(policy, options.device)
        check_rig(loaded.spec.cameras, options.width, options.height)
        home = Path(policy).expanduser()
    out = _new_folder(options.out, home / "drive")
    pairs = math.ceil(options.scenes / 2)
    rows = [row for pair in track(_drive_pairs(_Job(driver, options, out), pairs), "pairs", pairs) for row in pair]
    groups = {name: [row for row in rows if row["scenario"] == name] for name in options.scenarios}
    summary = {
        "policy": str(policy),
        "out": str(out),
        "scenes": len(rows),
        "metrics": _means(rows),
        "scenarios": {name: {"scenes": len(group), **_means(group)} for name, group in groups.items() if group},
    }
    results = {"format_version": FORMAT_VERSION, **summary, "settings": asdict(options), "rows": rows}
    write_bytes(out / "results.json", json.dumps(results, indent=1).encode())
    return summary


def _means(rows: list[Row]) -> dict[str, float]:
    columns = {name: [row[name] for row in rows] for name in ("success", "progress")}
    columns |= {fault: [fault in row["faults"] for row in rows] for fault in FAULTS}
    return {name: float(np.mean(column)) for name, column in columns.items()}


def _new_folder(named: str, parent: Path) -> Path:
    out = Path(named).expanduser() if named else next(p for n in count(1) if not (p := parent / f"{n:03d}").exists())
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"out={named} already holds something. Name a new folder.")
    try:
        out.mkdir(parents=True, exist_ok=bool(named))
    except OSError as error:
        raise UserError(f"cannot make {out}: {error.strerror}. Name another folder with out=FOLDER.") from None
    return out


@dataclass
class _Job:
    driver: "Policy | str"
    options: DriveOptions
    out: Path

    def __call__(self, pair: int) -> list[Row]:
        options = self.options
        index, place = divmod(pair, len(options.scenarios))
        rows = []
        for number, (scene, _) in enumerate(draw_pair(options.scenarios[place], options.seed, index), 2 * index):
            video = self.out / f"{scene.name}.mp4" if number < options.videos else None
            rows.append(drive_scene(scene, self.driver, options, video))
        return rows


_job: _Job  # a worker's, inherited when it forks, so that the policy is loaded once and never pickled


def _adopt(job: _Job) -> None:
    global _job
    _job = job
    if not isinstance(job.driver, str):
        import torch

        torch.set_num_threads(1)


def _work(pair: int) -> list[Row]:
    return _job(pair)


def _drive_pairs(job: _Job, pairs: int) -> Iterator[list[Row]]:
    workers = min(job.options.workers or os.cpu_count() or 1, pairs)
    if workers == 1 or job.options.device != "cpu":
        yield from map(job, range(pairs))
    else:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _adopt, (job,)) as pool:
            yield from pool.map(_work, range(pairs))
