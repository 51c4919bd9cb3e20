"""What every model is."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from tokendrive.config import Sampling, require
from tokendrive.nn.trainable import Trainable
from tokendrive_data.batches import Batch


@dataclass
class PlannerConfig:
    kind: str = ""


class Planner(Trainable):
    """A model sets `spec` when it is built, and gives `loss` and `plan`."""

    Config: ClassVar[type[PlannerConfig]] = PlannerConfig  # the dataclass behind its `model.*` settings
    stages: ClassVar[tuple[str, ...]] = ("planner",)  # those that an experiment must list, in order
    tokenizer: Trainable  # if it has a tokenizer stage; built first, so that its seed is the same in any variant

    def __init__(self, config: Any, cameras: tuple[str, ...]) -> None:
        super().__init__()
        self.config = config

    @classmethod
    def check_stages(cls, config: Any, stages: list[str]) -> None:
        """A last `finetune` may be left out."""
        require(
            list(cls.stages) in (stages, [*stages, "finetune"]), f"stages={stages}: this model's are {list(cls.stages)}"
        )

    @abstractmethod
    def plan(self, batch: Batch, sampling: Sampling) -> dict[str, Tensor]:
        """`poses` [batch, 1 + samples, steps, 3], the greedy plan first. Any other entry is a figure per window."""
