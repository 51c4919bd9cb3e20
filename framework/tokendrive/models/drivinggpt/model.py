"""Image tokens and three action tokens for each frame, under one causal mask and one next-token loss (equation 1)."""

from dataclasses import dataclass, field

from tokendrive.models.world_model.config import WorldModelConfig
from tokendrive.models.world_model.model import WorldModel
from tokendrive.tokenizers.actions import DeltaActions, DeltaConfig
from tokendrive.tokenizers.scene import ImageConfig, ImageTokenizer


@dataclass
class DrivingGPTConfig(WorldModelConfig):
    token_dropout: float = 0.1
    mirror: bool = True
    tokenizer: ImageConfig = field(default_factory=ImageConfig)
    actions: DeltaConfig = field(default_factory=DeltaConfig)


class DrivingGPT(WorldModel):
    Config = DrivingGPTConfig
    config: DrivingGPTConfig

    def __init__(self, config: DrivingGPTConfig, cameras: tuple[str, ...]) -> None:
        scenes = ImageTokenizer(config.tokenizer, cameras, config.steps * config.dt) if config.scenes else None
        super().__init__(config, cameras, scenes, DeltaActions(config.actions, config.dt))
