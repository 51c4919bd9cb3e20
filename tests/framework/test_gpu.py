import json

import pytest
import torch
from commands import invoke

from tokendrive import Policy

pytestmark = pytest.mark.gpu


def test_a_run_trains_and_resumes_in_bf16_and_plans_as_on_a_cpu(world, tmp_path):
    settings = [f"data.path={world}", f"run.dir={tmp_path}", "wandb.mode=disabled", "data.workers=2"]
    invoke("train", "compact_va/smoke", *settings)
    invoke("train", "compact_va/smoke", *settings, "trainer.max_steps=40")
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    losses = [row["train/trajectory"] for row in rows if "train/trajectory" in row]
    assert losses[-1] < 0.9 * losses[0]

    cpu, exact, fast = (
        Policy.load(tmp_path, "cpu", "32-true"),
        Policy.load(tmp_path, "cuda", "32-true"),
        Policy.load(tmp_path),
    )
    assert fast.bf16 and fast.device.type == "cuda"
    for window in list(cpu.windows(world))[:4]:  # the later ones replay the first one's CUDA graphs
        expected = cpu.plan(window, samples=2)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            assert exact.plan(window, samples=2).samples == pytest.approx(expected.samples, abs=0.01)
        assert fast.plan(window).poses[:8] == pytest.approx(expected.poses[:8], abs=0.5)
