"""The script runs against a stand-in that has the layout and the Trajectory class of NAVSIM v1.1."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from scoring import drive, evaluation

from tokendrive.evaluate.navsim_submission import SPLITS
from tokendrive_data.window import WindowSpec

TOKENS = ["00123456789e0123", "3dc6b109b480502f"]  # YAML would take the first for a number
CLIPS = [drive((1, 4), (8, 6), marks=dict(zip(TOKENS, [0.0, 1.0], strict=True)))]
TRAJECTORY = """
from dataclasses import dataclass

@dataclass
class Trajectory:
    poses: object

    def __post_init__(self):
        assert self.poses.shape == (8, 3) and self.poses.dtype == "float32"
"""
READ = """
import json, pickle
submission = pickle.load(open("submission.pkl", "rb"))
print(json.dumps(submission, default=lambda trajectory: trajectory.poses.tolist()))
"""


@pytest.mark.parametrize("spec", [WindowSpec(), WindowSpec(dt=0.5, steps=8)])
def test_plans_at_any_rate_become_eight_poses_by_token(spec, tmp_path):
    evaluation(CLIPS, spec=spec, source="navsim").save(tmp_path)
    poses = json.loads((tmp_path / "navsim_trajectories.json").read_text())["poses"]
    assert list(poses) == TOKENS
    np.testing.assert_allclose(poses[TOKENS[0]], [[x, 0, 0] for x in (2, 4, 7, 10, 13, 16, 19, 22)], atol=1e-3)
    evaluation(CLIPS, spec=WindowSpec(steps=30), source="navsim").save(tmp_path)
    assert not (tmp_path / "navsim_trajectories.json").exists()


def test_the_script_beside_the_trajectories_makes_a_whole_submission_or_none(tmp_path):
    evaluation(CLIPS, source="navsim", privileged_input=True).save(tmp_path)
    devkit = tmp_path / "devkit/navsim"
    (devkit / SPLITS).mkdir(parents=True)
    (devkit / "common").mkdir()
    (devkit / "common/dataclasses.py").write_text(TRAJECTORY)
    (devkit / SPLITS / "navtest.yaml").write_text(f"tokens: [{', '.join(TOKENS)}]")
    (devkit / SPLITS / "navmini.yaml").write_text(f"tokens: [{TOKENS[0]}, absent]")

    def python(*args):
        env = os.environ | {"PYTHONPATH": str(devkit.parent)}
        return subprocess.run([sys.executable, *args], cwd=tmp_path, env=env, capture_output=True, text=True)

    script = ["navsim_submission.py", "navsim_trajectories.json", "submission.pkl"]
    refused = python(*script, "--split", "navmini")
    assert refused.returncode == 1 and "1 of navmini's 2 tokens have no plan, such as absent" in refused.stderr
    made = python(*script, "--team", "Us", "--country", "Here")
    assert made.returncode == 0 and "privileged input" in made.stderr
    assert "File exists" in python(*script).stderr
    assert json.loads(python("-c", READ).stdout) == {
        "team_name": "Us",
        "authors": "",
        "email": "",
        "institution": "",
        "country / region": "Here",
        "predictions": [json.loads((tmp_path / "navsim_trajectories.json").read_text())["poses"]],
    }
