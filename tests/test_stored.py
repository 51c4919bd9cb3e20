"""What a release stored must open in every later one. Never remake these files: add a migration, and a new folder."""

import json
import shutil
from pathlib import Path

import pytest
from commands import invoke, invoke_json

from tokendrive import Policy
from tokendrive.train.checkpoint import load_checkpoint

V1 = Path(__file__).parent / "stored" / "v1"


def test_the_stored_dataset_opens_whole():
    found = invoke_json("data", "check", V1 / "dataset")
    assert found["problems"] == []
    assert [(drive["stops"], list(drive["frames"])) for drive in found["drives"]] == [(1, ["front"])] * 4


@pytest.mark.parametrize("model", ["compact_va", "drivinggpt", "dap"])
def test_a_stored_policy_plans_as_it_did(model):
    policy = Policy.load(V1 / model, "cpu", "32-true")
    plan = policy.plan(policy.windows(V1 / "dataset")[1])
    assert plan.poses[-1] == pytest.approx(json.loads((V1 / "last_poses.json").read_text())[model], abs=1e-3)


def test_the_stored_checkpoint_resumes(tmp_path):
    run = shutil.copytree(V1 / "compact_va", tmp_path / "run")
    invoke("train", run / "config.yaml", f"run.dir={run}", f"data.path={V1}/dataset", "trainer.max_steps=4")
    resumed = load_checkpoint(run / "checkpoints/planner/latest.ckpt")
    assert resumed["step"] == resumed["optimizer"]["state"][0]["step"] == 4
    assert [json.loads(line)["step"] for line in (run / "metrics.jsonl").read_text().splitlines()] == [4, 4]
