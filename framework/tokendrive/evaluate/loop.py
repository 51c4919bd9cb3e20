"""Planning and scoring one batch of windows."""

from collections.abc import Iterator

from tokendrive.config import Sampling
from tokendrive.evaluate.baselines import Baseline
from tokendrive.evaluate.scores import score_windows
from tokendrive.metrics import ScoreOptions
from tokendrive.plan import Plan
from tokendrive.policy import Policy
from tokendrive_data.batches import Batch
from tokendrive_data.window import Window
from tokendrive_data.windows import Windows


def score_batch(
    planner: Policy | Baseline, windows: Windows, batch: Batch, sampling: Sampling, options: ScoreOptions
) -> Iterator[tuple[Window, Plan, dict[str, float]]]:
    plans = planner.plan_batch(batch, sampling)
    cut = [windows.with_scene(number, frames=False) for number in batch["number"].tolist()]
    return zip(cut, plans, score_windows(cut, plans, options), strict=True)
