"""How far plans lie from the truth."""

from tokendrive.metrics.paths import checked_xy
from tokendrive_data.geometry import Array


def distances(planned: Array, truth: Array) -> Array:
    """Metres [batch, steps] between paths [batch, steps, 2 or 3]."""
    xp, planned, truth = checked_xy(planned, truth)
    return xp.hypot(planned[..., 0] - truth[..., 0], planned[..., 1] - truth[..., 1])


def displacement_scores(planned: Array, truth: Array, samples: Array | None = None) -> dict[str, Array]:
    """`ade` and `fde` [batch], and `min_ade_6` where `samples` [batch, n, steps, 2] has at least six to a window."""
    errors = distances(planned, truth)
    scores = {"ade": errors.mean(1), "fde": errors[:, -1]}
    if samples is not None and samples.shape[1] >= 6:
        xp, truth = checked_xy(truth)
        scores["min_ade_6"] = xp.amin(xp.stack([distances(samples[:, k], truth).mean(1) for k in range(6)]), 0)
    return scores
