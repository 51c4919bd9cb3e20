"""A sweep's table: each cell's mean and spread over its seeds."""

import csv
import io
import json
import statistics
from pathlib import Path
from typing import Any, TypedDict

from tokendrive.evaluate.results import SUMMARY, read_summary
from tokendrive.launch.sweep_file import describe
from tokendrive.metrics import NAMES
from tokendrive.train.run_folder import locked
from tokendrive_data.files import write_bytes

FORMAT_VERSION = 1
PLAN, RESULTS = "sweep.json", "results"
USUAL = ("ade", "min_ade_6", "stop_success_rate", "go_success_rate", "decision_success_rate", "twin_accuracy")


class PlannedRun(TypedDict):
    name: str  # of its folder
    seed: int
    eval: dict[str, Any]  # the sweep's changes to the evaluation's settings
    out: str  # where in its folder the evaluation goes


class PlannedCell(TypedDict):
    settings: dict[str, Any]
    runs: list[PlannedRun]


class Plan(TypedDict):
    """Only the snapshot of the code that wrote it reads it."""

    format_version: int
    metrics: list[str]
    cells: list[PlannedCell]


def read_plan(folder: Path) -> Plan:
    return json.loads((folder / PLAN).read_bytes())


def is_done(home: Path, run: PlannedRun) -> bool:
    return (home / run["name"] / run["out"] / SUMMARY).is_file()


def results(home: Path, plan: Plan) -> dict[str, Any]:
    """The spread is the sample standard deviation over the seeds that have the metric."""
    cells: list[dict[str, Any]] = []
    caveats: dict[str, None] = {}
    scored = set()
    for cell in plan["cells"]:
        runs, scores = [], []
        for run in cell["runs"]:
            log = max(home.glob(f"launch/*/{run['name']}.log"), default=None)
            about = {"seed": run["seed"], "dir": str(home / run["name"]), "log": log and str(log)}
            runs.append(about | {"finished": is_done(home, run)})
            if runs[-1]["finished"]:
                summary = read_summary(home / run["name"] / run["out"])
                scores.append(summary["metrics"])
                caveats |= dict.fromkeys(summary["caveats"])
                spec = summary["about"]["spec"]
                scored.add((summary["windows"], summary["about"]["data_digest"], spec["dt"], spec["steps"]))
        metrics = {}
        for name in NAMES:
            if values := [score[name] for score in scores if score.get(name) is not None]:
                spread = statistics.stdev(values) if len(values) > 1 else None
                metrics[name] = {"mean": statistics.fmean(values), "std": spread, "seeds": len(values)}
        label = describe(cell["settings"]) or "base"
        cells.append(
            {"cell": label, "settings": cell["settings"], "finished": len(scores), "runs": runs, "metrics": metrics}
        )
    if len(scored) > 1:
        caveats["the cells were scored on different windows or horizons, so their figures do not compare"] = None
    columns = plan["metrics"] or [name for name in USUAL if any(name in cell["metrics"] for cell in cells)]
    return {"format_version": FORMAT_VERSION, "columns": columns, "cells": cells, "caveats": list(caveats)}


def save_results(home: Path, plan: Plan) -> None:
    """Every run does this as it ends, so the last one leaves the whole table."""
    with locked(home / "launch", wait=True):
        found = results(home, plan)
        names = [name for name in NAMES if any(name in cell["metrics"] for cell in found["cells"])]
        columns = [(name, figure) for name in names for figure in ("mean", "std")]
        writer = csv.writer(text := io.StringIO())
        writer.writerow(["cell", "finished", "runs", *map("_".join, columns), "caveats"])
        for cell in found["cells"]:
            figures = [cell["metrics"].get(name, {}).get(figure) for name, figure in columns]
            writer.writerow([cell["cell"], cell["finished"], len(cell["runs"]), *figures, "; ".join(found["caveats"])])
        write_bytes(home / f"{RESULTS}.csv", text.getvalue().encode())
        write_bytes(home / f"{RESULTS}.json", json.dumps(found, indent=2).encode())
