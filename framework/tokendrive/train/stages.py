"""Running an experiment: each stage that is not yet finished, and then the policy."""

import hashlib
import shlex
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from tokendrive import interrupt
from tokendrive.config import Experiment
from tokendrive.models import Planner, planner_class
from tokendrive.nn.encoder import ImageEncoder
from tokendrive.nn.trainable import Trainable
from tokendrive.policy.storage import save_policy
from tokendrive.ranks import Ranks, on_ranks
from tokendrive.tokenizers.scene import ImageTokenizer
from tokendrive.train.checkpoint import LATEST
from tokendrive.train.log import RunLog, wandb_mode
from tokendrive.train.run_folder import FREE_IN_SCHEDULES, check_run, held, provenance, write_config
from tokendrive_data.progress import say
from tokendrive_data.windows import Catalog


def train(config: Experiment) -> Path:
    """Train or resume, and return the run's folder."""
    with interrupt.listening():
        on_ranks(config.trainer, _train, config)
    return Path(config.run.dir)


def build_model(config: Experiment, cameras: tuple[str, ...]) -> Planner:
    torch.manual_seed(config.seed)
    return planner_class(config.model.kind)(config.model, cameras)


def preflight(config: Experiment) -> tuple[Catalog, Planner]:
    """Find every mistake that can be found before anything is trained or written."""
    wandb_mode(config.wandb)
    catalog = Catalog(config.data)
    check_run(config, catalog.dataset.digest)
    model: Any = build_model(config, catalog.cameras())
    catalog.windows(model.spec, config.data.split, config.data.train_windows).require()
    if "encoder" in config.stages:
        catalog.windows(model.pretrainer().spec, config.data.split, config.data.train_windows).require()
    if not Path(config.run.dir, "checkpoints", "planner", LATEST).exists():
        for part in model.modules():
            if isinstance(part, ImageEncoder | ImageTokenizer):
                part.load_pretrained()
    return catalog, model


def _train(ranks: Ranks, config: Experiment) -> None:
    catalog, model = preflight(config)
    folder = Path(config.run.dir)
    config.provenance = check_run(config, catalog.dataset.digest) or provenance(catalog.dataset.digest)
    with ExitStack() as stack:
        ranks.barrier()
        stack.enter_context(held(folder, ranks))
        if ranks.rank == 0:
            write_config(config)
        ranks.barrier()
        log = RunLog(config, active=ranks.rank == 0)
        stack.push(lambda failure, *_: log.close(failure))
        steps = {stage: _STAGES[stage](model, catalog, config, ranks, log) for stage in config.stages}
        if ranks.rank == 0:
            save_policy(folder / "policy", model, config.data, asdict(config.provenance) | {"steps": steps})
    say(f"The policy is in {folder / 'policy'}. Next: tokendrive eval {shlex.quote(str(folder))}")


def _upstream(stage: str, module: Trainable, catalog: Catalog, config: Experiment, ranks: Ranks, log: RunLog) -> int:
    """Train a part of the model and freeze it. Runs that share a folder and its settings train it once."""
    from tokendrive.train.fit import fit

    folder = Path(config.run.dir, "checkpoints", stage)
    with ExitStack() as stack:
        if config.run.shared_dir:
            settings = asdict(config.schedule(stage)[1]) | asdict(config.data)
            settings = {k: v for k, v in settings.items() if k not in (*FREE_IN_SCHEDULES, "path", "workers")}
            key = (module.config, module.spec, settings, config.seed, config.trainer.precision, catalog.dataset.digest)
            folder = Path(config.run.shared_dir, f"{stage}-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}")
            stack.enter_context(held(folder, ranks, wait=True))
        steps = fit(stage, module, folder, catalog, config, ranks, log)
    module.requires_grad_(False)
    return steps


def _tokenizer(model: Planner, catalog: Catalog, config: Experiment, ranks: Ranks, log: RunLog) -> int:
    return _upstream("tokenizer", model.tokenizer.requires_grad_(True), catalog, config, ranks, log)


def _encoder(model: Any, catalog: Catalog, config: Experiment, ranks: Ranks, log: RunLog) -> int:
    """Like pretrained weights, it is the same for every seed."""
    torch.manual_seed(0)
    pretrainer = model.pretrainer()
    steps = _upstream("encoder", pretrainer, catalog, replace(config, seed=0), ranks, log)
    model.memory.encoder = pretrainer.encoder
    return steps


def _planner(model: Planner, catalog: Catalog, config: Experiment, ranks: Ranks, log: RunLog) -> int:
    from tokendrive.train.fit import fit

    return fit("planner", model, Path(config.run.dir, "checkpoints", "planner"), catalog, config, ranks, log)


def _tokens(model: Any, catalog: Catalog, config: Experiment, ranks: Ranks, log: RunLog) -> int:
    from tokendrive.train.tokens import write_tokens

    catalog.tokens = write_tokens(model.encoding(), catalog, config, ranks)
    return 0


def _finetune(model: Any, catalog: Catalog, config: Experiment, ranks: Ranks, log: RunLog) -> int:
    """Train `model.finetuner`, a module that holds the planner.

    Its folder is named for the weights that it starts from, so a planner that trains on is fine-tuned afresh.
    """
    from tokendrive.train.fit import fit
    from tokendrive.train.tokens import weights_hash

    folder = Path(config.run.dir, "checkpoints", f"finetune-{ranks.gather(weights_hash(model))[0]}")
    torch.manual_seed(config.seed)
    finetuner = model.finetuner(catalog.windows(model.spec, config.data.split, config.data.train_windows))
    return fit("finetune", finetuner, folder, catalog, config, ranks, log)


_STAGES = {"tokenizer": _tokenizer, "encoder": _encoder, "tokens": _tokens, "planner": _planner, "finetune": _finetune}
