"""`tokendrive eval`: a policy and a dataset become one row per window."""

import hashlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F

from tokendrive import interrupt
from tokendrive.config import Hardware, Sampling, at_least, require
from tokendrive.evaluate.baselines import BASELINES, Baseline
from tokendrive.evaluate.imagined import ImaginedOptions, places, score_imagined
from tokendrive.evaluate.loop import score_batch
from tokendrive.evaluate.results import Evaluation, Row, check_destination, make_row
from tokendrive.metrics import ScoreOptions
from tokendrive.policy import Policy
from tokendrive.policy.storage import find_policy, read_config
from tokendrive.ranks import Ranks, on_ranks
from tokendrive.settings import Layer, merge, parse_overrides
from tokendrive_data.catalog import Catalog
from tokendrive_data.errors import UserError
from tokendrive_data.options import DataOptions
from tokendrive_data.progress import progress
from tokendrive_data.window import WindowSpec
from tokendrive_data.windows import Windows


@dataclass
class EvalHardware(Hardware):
    batch_size: int = 16  # on each rank


@dataclass
class EvalConfig:
    data: DataOptions = field(default_factory=lambda: DataOptions(split="val"))
    trainer: EvalHardware = field(default_factory=EvalHardware)
    sampling: Sampling = field(default_factory=Sampling)
    metrics: ScoreOptions = field(default_factory=ScoreOptions)
    imagined: ImaginedOptions = field(default_factory=ImaginedOptions)
    seed: int = 0
    max_windows: int = 0  # 0 is all
    out: str = ""  # by default a folder under POLICY/eval, named for these settings
    like: str = ""  # for a baseline: a run whose data and windows it takes, so that the two can be compared
    dt: float = 0.1  # for a baseline without `like`...
    steps: int = 64  # ...its horizon
    intent: Literal["keep", "mean", "shuffle", "remove"] = "keep"  # COMPACT-VA's interventions on the intent token

    def __post_init__(self) -> None:
        at_least(self.trainer, "trainer", batch_size=1)
        require(self.dt > 0 and self.steps > 1 and self.max_windows >= 0, "dt, steps and max_windows must be positive")


def evaluate(policy: str | Path, overrides: Iterable[str] = ()) -> Evaluation:
    """Score a run, an export or a baseline. A trained policy's own `data.*` settings are the defaults."""
    policy, given = str(policy), parse_overrides(overrides)
    config = merge(EvalConfig, given)
    require(policy in BASELINES or not config.like, "`like` is only for the baselines")
    trained_on = None
    if source := config.like if policy in BASELINES else policy:
        trained_on = read_config(find_policy(Path(source).expanduser()))
        config = merge(EvalConfig(data=held_out(trained_on["data"], given)), given)
    return on_ranks(config.trainer, _evaluate, policy, config, trained_on)


def held_out(data: DataOptions, given: Layer) -> DataOptions:
    """A run that trained on everything has nothing held out, and its results say so."""
    return replace(data, split=data.split if data.split != "train" and "data.path" not in given[1] else "val")


def reading(spec: WindowSpec, trained_on: DataOptions, catalog: Catalog) -> WindowSpec:
    """With another `data.cameras`, those stand in for the cameras that a model was trained on."""
    if not spec.cameras or catalog.options.cameras == trained_on.cameras:
        return spec
    require(len(catalog.cameras()) == len(spec.cameras), f"data.cameras: the policy reads {list(spec.cameras)}")
    return replace(spec, cameras=catalog.cameras())


def _evaluate(ranks: Ranks, name: str, config: EvalConfig, trained_on: dict[str, Any] | None) -> Evaluation:
    catalog, data = Catalog(config.data), config.data
    planner: Policy | Baseline
    if name in BASELINES:
        spec = Policy.load(config.like, "cpu").spec if config.like else WindowSpec(config.dt, config.steps)
        planner = Baseline(name, WindowSpec(spec.dt, spec.steps))
    else:
        planner = Policy.load(name, ranks.device, config.trainer.precision)
        spec = planner.spec
    spec = reading(spec, trained_on["data"], catalog) if trained_on else spec
    windows = catalog.windows(spec, data.split, data.eval_windows).require()
    left_out, windows = catalog.marks_left_out(windows, data.split), windows.at_most(config.max_windows)
    about = _about(name, config, catalog, windows, planner, trained_on) | {"marks_left_out": len(left_out)}
    if isinstance(planner, Baseline):
        windows.spec = left_out.spec = planner.spec

    home = Path("runs", name) if name in BASELINES else Path(name).expanduser()
    label = hashlib.sha256(repr(about).encode()).hexdigest()[:8]
    folder = Path(config.out).expanduser() if config.out else home / "eval" / f"{data.split}-{label}"
    check_destination(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}. Name another folder with out=DIR.") from None

    rows = _rows(ranks, planner, windows, config)
    if config.intent != "keep":
        rows = _rows(ranks, planner, windows, config, _intervention(planner, rows, config))
    if isinstance(planner, Policy) and config.imagined.windows and getattr(planner.model.config, "scenes", False):
        filmed = catalog.windows(replace(planner.model.spec, cameras=spec.cameras), data.split, data.eval_windows)
        loading = ranks.loading(config.trainer.batch_size, config.seed, data.workers)
        scores, about["overall"] = score_imagined(planner, filmed, windows, config.imagined, ranks, loading)
        rows = [row | scores.get(place, {}) for row, place in zip(rows, places(windows), strict=True)]
    evaluation = Evaluation(rows, about, len(windows), folder)
    if about["source"] == "navsim" and not config.max_windows:  # a submission needs a plan for every token
        evaluation.unscored = _rows(ranks, planner, left_out, config)
    if ranks.rank == 0:
        evaluation.save(folder)
    ranks.barrier()
    return evaluation


def _about(
    name: str, config: EvalConfig, catalog: Catalog, windows: Windows, planner: Policy | Baseline, trained_on: Any
) -> dict[str, Any]:
    data, trained = config.data, isinstance(planner, Policy)
    same_data = trained and trained_on["about"].get("data_hash") == catalog.dataset.digest
    return {
        "policy": name if name in BASELINES else str(Path(name).expanduser().resolve()),
        "training": trained_on["about"] if trained else None,
        "data": data.path if "://" in data.path else str(Path(data.path).expanduser().absolute()),
        "data_digest": catalog.dataset.digest,
        "source": catalog.manifest["source"]["name"],
        "split": data.split,
        "spec": asdict(windows.spec),
        "settings": {key: value for key, value in asdict(config).items() if key not in ("trainer", "out")},
        "precision": "bf16-mixed" if getattr(planner, "bf16", False) else "32-true",
        "command_from_future": trained and "future" in (data.command, trained_on["data"].command),
        "privileged_input": planner.spec.bev is not None,
        "training_data": same_data
        and (data.split == trained_on["data"].split or "all" in (data.split, trained_on["data"].split)),
    }


def _rows(
    ranks: Ranks, planner: Policy | Baseline, windows: Windows, config: EvalConfig, intents: torch.Tensor | None = None
) -> list[Row]:
    """Every rank's rows, in the windows' order."""
    loader = ranks.loading(config.trainer.batch_size, config.seed, config.data.workers).once(windows)
    rows: list[Row] = []
    with progress("eval", len(windows) // ranks.size) as show:
        for batch in loader:
            if interrupt.received():
                break
            if intents is not None:
                batch["intent"] = intents[batch["number"]]
            scored = score_batch(planner, windows, batch, config.sampling, config.metrics)
            for number, (window, plan, scores) in zip(batch["number"].tolist(), scored, strict=True):
                rows.append(make_row(window, windows.clips[number], plan, scores))
            show(len(rows), "")
    if ranks.any(interrupt.received()):
        raise interrupt.Interrupted("the evaluation did not finish. Run it again.")
    return [row for share in ranks.gather(rows) for row in share]


def _intervention(planner: Policy | Baseline, rows: list[Row], config: EvalConfig) -> torch.Tensor:
    """Each window's mix of intent entries, from the codes that the windows chose for themselves."""
    if isinstance(planner, Baseline) or "intent_code" not in rows[0]["notes"]:
        raise UserError(f"intent={config.intent}: this policy has no intent token")
    codes = torch.tensor([int(row["notes"]["intent_code"]) for row in rows])
    chosen = F.one_hot(codes, planner.model.config.intent.codes).float()
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(config.seed))
    return {"mean": chosen.mean(0).expand_as(chosen), "shuffle": chosen[order], "remove": chosen[:, :0]}[config.intent]
