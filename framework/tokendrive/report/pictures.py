"""Pictures of plans. They are plain matplotlib figures, made without pyplot, so none needs closing."""

from collections.abc import Mapping
from itertools import cycle

import numpy as np
import simplejpeg
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tokendrive.plan import Plan
from tokendrive_data.clip import Camera, last_at
from tokendrive_data.draw import PATH_COLORS, draw_bev, draw_camera
from tokendrive_data.geometry import STOPPED_MPS, step_speeds
from tokendrive_data.window import Window

INK, MUTED = "#1f2933", "#6b7580"
STYLE: dict = {
    "text.parse_math": False,  # names are users' text
    "font.size": 9,
    "text.color": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": MUTED,
    "axes.labelcolor": MUTED,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "grid.color": "#e9ecef",
    "legend.frameon": False,
}
TRUTH = "logged"
MAX_CAMERAS = 3
STALE_S = 1.0


@rc_context(STYLE)
def plan_picture(window: Window, plans: Mapping[str, Plan]) -> Figure:
    """The present frames, the plans and their samples against the truth from above, and the speed profiles."""
    paths = {} if window.future is None else {TRUTH: window.future}
    paths |= {f"{name} (plan)" if name == TRUTH else name: plan.poses for name, plan in plans.items()}
    samples = {f"{name}, samples": plan.samples for name, plan in plans.items() if _varied(plan)}
    views = _views(window)[:MAX_CAMERAS]

    figure = Figure((11, 4.8 if views else 3.8), layout="constrained")
    figure.suptitle(window.name, x=0.01, ha="left", fontweight="bold")
    columns = figure.add_gridspec(1, 2, width_ratios=(6.4, 4.6))
    draw_bev(figure.add_subplot(columns[1]), window.clip, window.time, window.origin, paths | samples)
    if views:
        aspects = [rgb.shape[1] / rgb.shape[0] for _, rgb, _ in views]
        height = min(6.0 / sum(aspects) + 0.2, 2.7)
        rows = columns[0].subgridspec(2, len(views), height_ratios=(height, 4.1 - height), width_ratios=aspects)
        for k, (name, rgb, camera) in enumerate(views):
            ax = figure.add_subplot(rows[0, k])
            draw_camera(ax, rgb, camera, paths)
            ax.set_title(name, fontsize="small", color=MUTED)
    draw_speeds(figure.add_subplot(rows[1, :] if views else columns[0]), window, plans, samples=True)
    return figure


def draw_speeds(ax: Axes, window: Window, plans: Mapping[str, Plan], samples: bool = False) -> None:
    """The truth is the wide line, so that a plan that matches it stays visible."""

    def draw(poses: np.ndarray, dt: float, **style: object) -> None:
        ax.plot(dt * np.arange(1, poses.shape[-2] + 1), step_speeds(poses, dt).T, **style)  # type: ignore[arg-type]

    colors = cycle(PATH_COLORS)
    if window.future is not None and plans:
        draw(window.future, next(iter(plans.values())).dt, color=next(colors), linewidth=5, alpha=0.45)
    for plan, color in zip(plans.values(), colors, strict=False):
        draw(plan.poses, plan.dt, color=color, linewidth=1.8, zorder=3)
    for plan, color in zip(filter(_varied, plans.values() if samples else []), colors, strict=False):
        draw(plan.samples, plan.dt, color=color, linewidth=0.8, alpha=0.5)
    ax.axhspan(0, STOPPED_MPS, color="#eef0f2", zorder=0, linewidth=0)
    top = max(2.0, 1.08 * ax.dataLim.ymax)
    ax.set(xlabel="seconds from now", ylabel="speed (m/s)", xlim=(0, max(ax.dataLim.xmax, 1)), ylim=(-0.03 * top, top))


def frame_at(camera: Camera, time: float) -> np.ndarray:
    return simplejpeg.decode_jpeg(camera.frames[int(last_at(camera.times, time))])


def _varied(plan: Plan) -> bool:
    return bool((plan.samples != plan.poses).any())


def _views(window: Window) -> list[tuple[str, np.ndarray, Camera | None]]:
    """From the clip where there is one, since it has the calibration, and frames that a baseline never read."""
    if window.clip is None:
        return [("", rgb, None) for frames in window.frames[-1:] for rgb in frames]
    return [
        (name, frame_at(camera, window.time), camera)
        for name, camera in window.clip.cameras.items()
        if abs(camera.times[last_at(camera.times, window.time)] - window.time) <= STALE_S
    ]
