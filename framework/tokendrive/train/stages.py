"""Running an experiment: each stage that is not yet finished, and then the policy."""

import hashlib
import shlex
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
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
from tokendrive.settings import flatten
from tokendrive.tokenizers.scene import ImageTokenizer
from tokendrive.train.checkpoint import LATEST, load_checkpoint
from tokendrive.train.log import RunLog, wandb_mode
from tokendrive.train.run_folder import check_run, held, is_free, provenance, write_config
from tokendrive.train.tokens import weights_hash, write_tokens
from tokendrive_data.catalog import Catalog
from tokendrive_data.progress import say


def train(config: Experiment) -> Path:
    """Train or resume, and return the run's folder."""
    with interrupt.listening():
        on_ranks(config.trainer, _train, config)
    return Path(config.run.dir)


def build_model(config: Experiment, cameras: tuple[str, ...]) -> Planner:
    torch.manual_seed(config.seed)
    return planner_class(config.model.kind)(config.model, cameras)


def _planner_checkpoint(config: Experiment) -> Path:
    return Path(config.run.dir, "checkpoints", "planner", LATEST)


def preflight(config: Experiment) -> tuple[Catalog, Planner]:
    """Find every mistake that can be found before anything is trained or written."""
    wandb_mode(config.wandb)
    catalog = Catalog(config.data)
    check_run(config, catalog.dataset.digest)
    model: Any = build_model(config, catalog.cameras())
    catalog.windows(model.spec, config.data.split, config.data.train_windows).require()
    if "encoder" in config.stages:
        catalog.windows(model.pretrainer().spec, config.data.split, config.data.train_windows).require()
    if not _planner_checkpoint(config).exists():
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
        stages = _Stages(model, catalog, config, ranks, log, resumes_planner=_planner_checkpoint(config).exists())
        if stages.resumes_planner:
            model.load_state_dict(load_checkpoint(_planner_checkpoint(config))["model"])
        for stage in config.stages:
            getattr(stages, stage)()
        if ranks.rank == 0:
            steps = {stage: 0 if stage == "tokens" else config.schedule(stage)[1].max_steps for stage in config.stages}
            save_policy(folder / "policy", model, config.data, asdict(config.provenance) | {"steps": steps})
    unscored = config.data.split == "train" and all(shard["split"] != "val" for shard in catalog.manifest["shards"])
    command = f"tokendrive eval {shlex.quote(str(folder))}" + " data.path=HELD_OUT_DATA" * unscored
    say(f"The policy is in {folder / 'policy'}. Next: {command}")


@dataclass
class _Stages:
    """A method for each stage. A model has the parts and hooks that its own stages use."""

    model: Any
    catalog: Catalog
    config: Experiment
    ranks: Ranks
    log: RunLog
    resumes_planner: bool  # its checkpoint holds the parts that it began with, and no retrained ones may replace them

    def tokenizer(self) -> None:
        if not self.resumes_planner:
            self._share("tokenizer", self.model.tokenizer.requires_grad_(True), self.config)
        self.model.tokenizer.requires_grad_(False)

    def encoder(self) -> None:
        """Like pretrained weights, it is the same for every seed."""
        encoder = self.model.encoding().module
        if not self.resumes_planner:
            torch.manual_seed(0)
            pretrainer = self.model.pretrainer()
            self._share("encoder", pretrainer, replace(self.config, seed=0))
            encoder.load_state_dict(pretrainer.encoder.state_dict())
        encoder.requires_grad_(False)

    def tokens(self) -> None:
        self.catalog.tokens = write_tokens(self.model.encoding(), self.catalog, self.config, self.ranks)

    def planner(self) -> None:
        self._fit("planner", self.model, _planner_checkpoint(self.config).parent, self.config)

    def finetune(self) -> None:
        """Its folder is named for the weights that it starts from, so a planner that trains on is fine-tuned afresh."""
        model, config = self.model, self.config
        folder = Path(config.run.dir, "checkpoints", f"finetune-{self.ranks.gather(weights_hash(model))[0]}")
        torch.manual_seed(config.seed)
        windows = self.catalog.windows(model.spec, config.data.split, config.data.train_windows)
        self._fit("finetune", model.finetuner(windows), folder, config)

    def _share(self, stage: str, module: Trainable, config: Experiment) -> None:
        """Runs that name one shared folder, and agree on all that shapes this module, train it once."""
        if not config.run.shared_dir:
            return self._fit(stage, module, Path(config.run.dir, "checkpoints", stage), config)
        settings = flatten({stage: asdict(config.schedule(stage)[1]), "data": asdict(config.data)})
        deciding = [item for item in settings if not is_free(item[0])]
        key = (module.config, module.spec, deciding, config.seed, config.trainer.precision, self.catalog.dataset.digest)
        folder = Path(config.run.shared_dir, f"{stage}-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}")
        with held(folder, self.ranks, wait=True):
            self._fit(stage, module, folder, config)

    def _fit(self, stage: str, module: Trainable, folder: Path, config: Experiment) -> None:
        from tokendrive.train.fit import fit

        fit(stage, module, folder, self.catalog, config, self.ranks, self.log)
