"""Stopping and moving off: COMPACT-VA's behaviour metrics, and twin accuracy.

Paths are [batch, steps, 2 or 3] arrays or tensors in the ego frame, with the first point at dt. Each score is [batch],
and NaN where a window does not count. Times are compared in whole steps, so rounding cannot move a boundary.
"""

import math
from typing import Any

from tokendrive.metrics.options import ScoreOptions
from tokendrive.metrics.paths import checked_xy
from tokendrive_data.geometry import Array, step_speeds

SLACK = 1e-6  # of a step


def behavior_scores(planned: Array, truth: Array, dt: float, options: ScoreOptions | None = None) -> dict[str, Array]:
    """The behaviour metrics, and three plain columns: the two move-off times and `planned_stop_step`."""
    options = options or ScoreOptions()
    xp, planned, truth = checked_xy(planned, truth)
    batch, steps, _ = truth.shape
    rows, step = xp.arange(batch, device=truth.device), xp.arange(steps, device=truth.device)
    tolerance = options.tolerance_s / dt
    speed, true_speed = step_speeds(planned, dt), step_speeds(truth, dt)
    stopped, true_stopped = speed < options.stopped_mps, true_speed < options.stopped_mps

    # Stops are ranges of steps, [start, end).
    opens, ends = _runs(xp, true_stopped)
    true_start = _first(opens & (ends - step >= options.min_stop_s / dt - SLACK))
    has_stop = true_start < steps
    true_start = true_start.clip(max=steps - 1)
    true_end = ends[rows, true_start]
    opens, ends = _runs(xp, stopped)
    overlap = xp.minimum(ends, true_end[:, None]) - xp.maximum(step, true_start[:, None])  # below 0, it is a gap
    start = xp.where(opens, overlap, -steps - 1).argmax(1)
    end = ends[rows, start]
    stops = stopped.any(1)

    go = _first((speed > options.moving_mps) & (step >= end[:, None])) + 1
    true_go = _first((true_speed > options.moving_mps) & (step >= true_end[:, None])) + 1
    goes = stops & (go <= steps)
    must_go = has_stop & (steps - true_go >= tolerance - SLACK)
    approach = has_stop & ~true_stopped[:, 0]
    depth = xp.minimum(step - true_start[:, None], true_end[:, None] - 1 - step)  # into the true stop
    holds = (stopped & (depth >= -tolerance - SLACK)).any(1) & (stopped | (depth < tolerance - SLACK)).all(1)
    miss = planned[rows, start] - truth[rows, true_start]

    def over(counted: Any, value: Any, unit: float = 1.0) -> Any:
        return xp.where(counted, xp.asarray(value, dtype=xp.float64) * unit, math.nan)

    return {
        "stop_success_rate": over(has_stop, holds),
        "roll_through_rate": over(approach, ~stops),
        "go_success_rate": over(must_go, goes & (go - true_go <= tolerance + SLACK)),
        "decision_success_rate": over(must_go, goes & (abs(go - true_go) <= tolerance + SLACK)),
        "stop_position_error": over(approach & stops, xp.hypot(miss[:, 0], miss[:, 1])),
        "stop_duration_error": over(has_stop & stops, abs((end - start) - (true_end - true_start)), dt),
        "planned_move_off_s": over(has_stop & goes, go, dt),
        "true_move_off_s": over(has_stop & (true_go <= steps), true_go, dt),
        "planned_stop_step": over(approach & stops, start),
    }


def twin_scores(
    planned: Array, truth: Array, twin: Array, dt: float, options: ScoreOptions | None = None
) -> dict[str, Array]:
    """`twin_accuracy` and the two move-off times, for windows in which the ego stands.

    A path moves off at its first fast step. That does not depend on the truth, as the planned stop does, so one plan
    for both twins scores exactly a half. Twins that do not part within the horizon are not counted.
    """
    xp, *paths = checked_xy(planned, truth, twin)
    steps = truth.shape[1]
    fast = [step_speeds(path, dt) > (options or ScoreOptions()).moving_mps for path in paths]
    go, true_go, twin_go = (xp.asarray((_first(flags) + 1).clip(max=steps), dtype=xp.float64) for flags in fast)
    nearer = xp.sign(abs(go - twin_go) - abs(go - true_go))
    return {
        "twin_accuracy": xp.where(true_go != twin_go, (nearer + 1) / 2, math.nan),
        "planned_move_off_s": xp.where(fast[0].any(1), go * dt, math.nan),
        "true_move_off_s": xp.where(fast[1].any(1), true_go * dt, math.nan),
    }


def _first(flags: Any) -> Any:
    """The first true step of each row, or the number of steps where there is none."""
    return (flags.cumsum(1) == 0).sum(1)


def _runs(xp: Any, flags: Any) -> tuple[Any, Any]:
    """Whether each step opens a run of true steps, and where the run that a true step is in ends."""
    opens = flags & ~xp.concatenate([xp.zeros_like(flags[:, :1]), flags[:, :-1]], 1)
    breaks = (~flags).cumsum(1)
    return opens, (breaks[:, None, :] <= breaks[:, :, None]).sum(2)
