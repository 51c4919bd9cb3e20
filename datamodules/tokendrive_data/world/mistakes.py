"""Drives that teach closed-loop driving. A faultless expert never shows how to recover, so here it is made to err.

A clip is marked only where the expert drives rightly for a while, so a planner learns the recovery and not the mistake.
"""

import math
from copy import copy
from dataclasses import replace

import numpy as np

from tokendrive_data.geometry import STOPPED_MPS, step_speeds
from tokendrive_data.world.referee import Referee
from tokendrive_data.world.scenarios import FRAME_S, Rng, Take
from tokendrive_data.world.traffic import TICK, Controls, Traffic

# In ticks of FRAME_S.
LAPSE, BETWEEN_LAPSES, DAWDLE = (2, 4), (8, 16), (1, 12)
CLEAN, CLEAN_STANDING = 6, 20  # without a mistake after a mark; a standing plan must also move off on time
LAPSE_MPS2, LAPSE_RADIANS = (-3.0, 1.5), 0.2
HALT_M, HALT_MPS2 = (2.0, 8.0), 4.5  # how far from its line it may brake hard
MARKED, MARKED_STANDING = 0.25, 0.5  # the shares of ticks
ATTEMPTS = 20


def teach(take: Take, seed: list[int], errs: bool) -> Take:
    """The scene marked from start to exit. If the expert `errs`, the first such drive that succeeds takes its place."""
    scene, drive = take
    marks, wrong = scene.marks, list[bool]()
    for attempt in range(1, 1 + ATTEMPTS * errs):
        referee = Referee(scene)
        tried = _attempt(referee, np.random.default_rng([*seed, attempt]))
        if referee.success:
            (drive, wrong), marks = tried, {}  # the scene's own marks were timed for the faultless drive
            break
    poses = drive.run_until(scene.at_exit).poses()[::TICK, 0]
    return replace(scene, marks=marks | _marks(poses, wrong, np.random.default_rng(seed))), drive


def _attempt(referee: Referee, rng: Rng) -> tuple[Traffic, list[bool]]:
    """Now and then it brakes or speeds up and steers off line. It may also halt short, and be slow to move off."""
    traffic, wrong, waited = Traffic(referee.scene.cars), [], 0
    dawdle, halt_m = rng.integers(*DAWDLE) * (rng.random() < 2 / 3), rng.uniform(*HALT_M) * (rng.random() < 0.5)
    ego = traffic.ego
    coming: list[Controls | None] = []  # each tick's acceleration and rate of turn, where it is not the expert's
    while not referee.over:
        if ego.holding and 0 < ego.to_line < halt_m:
            coming, halt_m = [(-HALT_MPS2, 0.0)] * math.ceil(ego.speed / HALT_MPS2 / FRAME_S), 0
        if not coming or (ego.speed < STOPPED_MPS and not coming[0]):  # no lapse follows closely on a move-off
            ticks = int(rng.integers(*LAPSE))
            lapse = rng.uniform(*LAPSE_MPS2), rng.uniform(-1, 1) * LAPSE_RADIANS / (ticks * FRAME_S)
            coming = [*[None] * int(rng.integers(*BETWEEN_LAPSES)), *[lapse] * ticks]
        acceleration, curvature = copy(ego).decide(traffic.time, traffic.cars)
        error, held = coming.pop(0), not ego.speed and waited < dawdle
        waited = 0 if ego.speed else waited + (acceleration > 0)
        controls = (0.0, curvature) if held else error and (error[0], curvature + error[1] / max(ego.speed, 2))
        wrong.append(acceleration > 0 if held else bool(error))
        for _ in range(TICK):
            traffic.step(controls)
            referee.watch(traffic)
    return traffic, wrong


def _marks(poses: np.ndarray, wrong: list[bool], rng: Rng) -> dict[str, float]:
    """Every recovery and move-off, and a share of the other ticks, given the ego's pose at each."""
    standing = step_speeds(poses[1:] - poses[0], FRAME_S) < STOPPED_MPS
    dawdles = [erring and still for erring, still in zip(wrong, standing, strict=False)]
    marks = {}
    for tick, (still, chance) in enumerate(zip(standing, rng.random(len(standing)), strict=True)):
        recovers, moves_off = any(wrong[tick - 1 : tick]), still and not standing[tick : tick + 3].all()
        spoilt = any(wrong[tick : tick + CLEAN]) or (
            still and not recovers and any(dawdles[tick : tick + CLEAN_STANDING])
        )
        if not spoilt and (recovers or moves_off or chance < (MARKED_STANDING if still else MARKED)):
            marks[f"tick-{tick}"] = tick * FRAME_S
    return marks
