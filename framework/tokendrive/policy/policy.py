"""Planning with a trained model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokendrive.config import Sampling, require
from tokendrive.models import Planner
from tokendrive.plan import Plan
from tokendrive.policy.storage import find_policy, load_model, read_config
from tokendrive.policy.stream import Stream
from tokendrive.policy.weights import store_for_planning
from tokendrive.precision import inference, pick_device, uses_bf16
from tokendrive_data.batches import Batch, collate, inputs_of
from tokendrive_data.catalog import Catalog
from tokendrive_data.options import DataOptions
from tokendrive_data.window import Window
from tokendrive_data.windows import Windows


class Policy:
    def __init__(self, model: Planner, device: torch.device, bf16: bool = False, data: DataOptions | None = None):
        self.model, self.device, self.bf16 = model, device, bf16
        self.data = data or DataOptions()  # how its training windows were chosen
        self.spec = replace(model.spec.without_future_scenes(), command=self.data.command)

    @classmethod
    def load(cls, path: str | Path, device: str | torch.device = "auto", precision: str = "auto") -> "Policy":
        """From a run or an exported folder. `precision` is auto, 32-true or bf16-mixed."""
        require(
            precision in ("auto", "32-true", "bf16-mixed"), f"precision={precision}: use auto, 32-true or bf16-mixed"
        )
        folder = find_policy(Path(path).expanduser())
        config = read_config(folder)
        kind, _, index = str(device).partition(":")
        require(kind in ("auto", "cpu", "cuda") and f"0{index}".isdecimal(), f"device={device}: use auto, cpu or cuda")
        where = pick_device(kind, int(index or 0))
        model, bf16 = load_model(folder, config).to(where), uses_bf16(precision, where)
        store_for_planning(model, bf16)
        return cls(model, where, bf16, config["data"])

    def plan(self, window: Window, samples: int = 0, seed: int = 0, **sampling: Any) -> Plan:
        """The greedy plan and `samples` more, drawn with `temperature`, `top_k` and `top_p`."""
        self.check(window)
        return self.plan_batch(collate([window], seed), Sampling(samples, **sampling))[0]

    def check(self, window: Window) -> None:
        spec = self.spec
        frames = (len(spec.frame_times), len(spec.cameras), spec.size[1], spec.size[0], 3)
        arrays = [("past", (spec.past_steps + 1, 3), np.float32), ("frames", frames, np.uint8)]
        arrays += [("bev", (len(spec.bev_times), *spec.bev.size[::-1]), np.uint8)] if spec.bev else []
        for name, shape, dtype in arrays:
            given = np.asarray(getattr(window, name))
            message = f"window.{name} is {given.dtype} {given.shape}, and this policy reads {dtype.__name__} {shape}"
            require(given.shape == shape and given.dtype == dtype, f"{message}. Cut the window with `policy.spec`.")
        require(np.isfinite(window.past).all(), "window.past holds NaN or infinite poses")

    def plan_batch(self, batch: Batch, sampling: Sampling) -> list[Plan]:
        with inference(self.bf16, self.device):
            planned = self.model.plan(to_device(inputs_of(batch), self.device), sampling)
        notes = {name: value.float().cpu().numpy() for name, value in planned.items()}
        poses, expected = notes.pop("poses"), (len(batch["past"]), 1 + sampling.samples, self.spec.steps, 3)
        require(poses.shape == expected, f"the model's `plan` gave poses of shape {poses.shape}, not {expected}")
        return [
            Plan(paths[0], paths[1:], self.spec.dt, {name: values[k].item() for name, values in notes.items()})
            for k, paths in enumerate(poses)
        ]

    def stream(self) -> Stream:
        """A stateful planner that takes one tick of frames and pose at a time."""
        return Stream(self.spec, self.device, self.plan_batch)

    def windows(self, path: str | Path, split: str = "val") -> Windows:
        """A dataset's windows, cut as this policy reads them."""
        catalog = Catalog(replace(self.data, path=str(path)))
        return catalog.windows(self.spec, split, self.data.eval_windows).require()


def to_device(batch: Batch, device: torch.device) -> Batch:
    return {name: x.to(device, non_blocking=True) if isinstance(x, Tensor) else x for name, x in batch.items()}
