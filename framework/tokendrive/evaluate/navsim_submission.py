"""Turn the trajectories that `tokendrive eval` wrote into a submission for NAVSIM v1's official PDMS.

Run this file with the Python of the devkit's own environment, on its v1.1 branch. It does not import tokendrive.

    python navsim_submission.py navsim_trajectories.json submission.pkl \\
        --team NAME --authors NAMES --email ADDRESS --institution NAME --country NAME
"""

from __future__ import annotations  # the devkit runs on Python 3.9

import argparse
import json
import pickle
import sys
from pathlib import Path

FORMAT_VERSION = 1
FIELDS = {
    "team": "team_name",
    "authors": "authors",
    "email": "email",
    "institution": "institution",
    "country": "country / region",
}
SPLITS = "planning/script/config/common/train_test_split/scene_filter"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trajectories", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--split", default="navtest", help="the devkit's split, all of whose tokens must have a plan")
    for flag in FIELDS:
        parser.add_argument(f"--{flag}", default="", help="the leaderboard needs it; scoring locally does not")
    args = parser.parse_args()

    try:
        import navsim
        import numpy as np
        import yaml
        from navsim.common.dataclasses import Trajectory
    except ImportError as error:
        sys.exit(f"error: {error}. Run this script in the NAVSIM devkit's environment.")
    try:
        saved = json.loads(args.trajectories.read_bytes())
        if saved["format_version"] != FORMAT_VERSION:
            sys.exit(f"error: {args.trajectories} is from another release. Use the script that lies beside it.")
        poses, caveats = saved["poses"], saved["caveats"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"error: cannot read trajectories from {args.trajectories}: {error!r}")
    split = Path(next(iter(navsim.__path__))) / SPLITS / f"{args.split}.yaml"
    if not split.is_file():
        sys.exit(f"error: the devkit has no split {split}. Name one with --split.")

    tokens = yaml.load(split.read_bytes(), yaml.BaseLoader).get("tokens")
    tokens = tokens if isinstance(tokens, list) else list(poses)
    if missing := [token for token in tokens if token not in poses]:
        sys.exit(
            f"error: {len(missing)} of {args.split}'s {len(tokens)} tokens have no plan, such as {missing[0]}. "
            "Import the whole split and evaluate on all of it."
        )
    submission = {key: getattr(args, flag) for flag, key in FIELDS.items()}
    submission["predictions"] = [{token: Trajectory(np.array(poses[token], np.float32)) for token in tokens}]
    data = pickle.dumps(submission)
    try:
        with args.out.open("xb") as file:
            file.write(data)
    except OSError as error:
        sys.exit(f"error: cannot write {args.out}: {error.strerror}. Name a new file.")
    for caveat in caveats:
        print(f"warning: {caveat}. Say so beside any score.", file=sys.stderr)
    print(f"{args.out}: {len(tokens)} trajectories")


if __name__ == "__main__":
    main()
