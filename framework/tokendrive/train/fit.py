"""Fitting one stage with Lightning, from its latest checkpoint if it has one."""

import inspect
import logging
import math
import warnings
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel

from tokendrive.config import Experiment, require
from tokendrive.nn.trainable import Trainable
from tokendrive.precision import bf16_kernels, keep_freed_memory
from tokendrive.ranks import Ranks
from tokendrive.train.checkpoint import BEST, LATEST, load_checkpoint
from tokendrive.train.log import RunLog
from tokendrive.train.module import StageModule, accelerate
from tokendrive.train.supervisor import Supervisor
from tokendrive_data.catalog import Catalog
from tokendrive_data.datamodule import ClipDataModule
from tokendrive_data.progress import progress, say


def fit(
    stage: str, model: Trainable, folder: Path, catalog: Catalog, config: Experiment, ranks: Ranks, log: RunLog
) -> None:
    """Leave `model` trained. A finished stage is only loaded."""
    key, schedule = config.schedule(stage)
    resumed = load_checkpoint(folder / LATEST) if (folder / LATEST).exists() else None
    ranks.barrier()
    if resumed:
        model.load_state_dict(resumed["model"])
        past_it = f"{folder} is at step {resumed['step']}, past {key}.max_steps. Raise that, or set another run.dir."
        require(resumed["step"] <= schedule.max_steps, past_it)
        if resumed["step"] == schedule.max_steps:
            say(f"{stage}: already finished, at step {resumed['step']}")
            return

    micro_batch, accumulation = schedule.split(ranks.size)
    loading = ranks.loading(micro_batch, config.seed, config.data.workers)
    data = ClipDataModule(catalog, model.spec, loading, schedule.val_windows)
    if not resumed:
        model.prepare(data.train)
    worth_compiling = ranks.device.type == "cuda" and schedule.max_steps >= 2000
    compiled = {"auto": worth_compiling, "true": True, "false": False}[config.trainer.compile]
    accelerate(model, compiled, config.trainer.activation_checkpointing)
    keep_freed_memory()
    module = StageModule(model.train(), schedule, config.seed, resumed)
    data.start = module.start * schedule.batch_size
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    say(
        f"{stage}: {trained / 1e6:.2f}M parameters, {len(data.train)} training windows"
        + (f" of {' and '.join(model.spec.cameras)}, " if model.spec.cameras else ", ")
        + (f"validating on {len(data.val)} of {data.val_total}" if data.val else "and none for validation")
        + (f"; resuming at step {module.start}" if resumed else "")
    )
    best = load_checkpoint(folder / BEST)["best"] if resumed and (folder / BEST).exists() else math.inf
    del resumed
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with progress(stage, schedule.max_steps) as show, warnings.catch_warnings(), bf16_kernels(ranks.bf16, ranks.device):
        warnings.filterwarnings("ignore", module="lightning")  # its hints are about our settings, not the user's
        Trainer(
            **_placement(ranks),
            precision="bf16-mixed" if ranks.bf16 else "32-true",
            max_steps=schedule.max_steps - module.start,
            accumulate_grad_batches=accumulation,
            callbacks=[Supervisor(stage, folder, module, data, config, ranks, log, show, best)],
            limit_val_batches=0,
            use_distributed_sampler=False,
            barebones=True,
        ).fit(module, datamodule=data)
    ranks.barrier()


def _placement(ranks: Ranks) -> dict[str, Any]:
    """The ranks exist already, so Lightning must neither start any nor guess at a cluster."""
    hardware = ranks.hardware
    place: dict[str, Any] = {"accelerator": ranks.device.type, "devices": hardware.devices}
    if ranks.size == 1:
        return place | {"plugins": [LightningEnvironment()]}
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    strategy = DDPStrategy(cluster_environment=TorchElasticEnvironment(), gradient_as_bucket_view=True, **options)
    return place | {"num_nodes": hardware.num_nodes, "strategy": strategy}
