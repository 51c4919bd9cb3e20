"""A command, then a block of BEV tokens and one curvature-acceleration token for each step."""

from dataclasses import dataclass, field

from torch import Tensor

from tokendrive.config import Sampling
from tokendrive.models.dap.post_tuning import PostTuningConfig, post_tune
from tokendrive.models.dap.sac_bc import SacBc, SacBcConfig
from tokendrive.models.world_model.config import WorldModelConfig
from tokendrive.models.world_model.model import WorldModel
from tokendrive.nn.transformer import TransformerConfig
from tokendrive.tokenizers.actions import CurvatureActions, CurvatureConfig
from tokendrive.tokenizers.scene import BevConfig, BevTokenizer
from tokendrive_data.batches import Batch
from tokendrive_data.windows import Windows


@dataclass
class DAPConfig(WorldModelConfig):
    parallel: bool = True
    command: bool = True
    ego_state: bool = True  # the action tokens hold no speed
    learned_places: bool = True
    action_weight: float = 32.0
    scheduled_sampling: float = 0.5
    backbone: TransformerConfig = field(default_factory=lambda: TransformerConfig(12, 512, 8, ffn_width=768, experts=8))
    tokenizer: BevConfig = field(default_factory=BevConfig)
    actions: CurvatureConfig = field(default_factory=CurvatureConfig)
    sac_bc: SacBcConfig = field(default_factory=SacBcConfig)
    post_tuning: PostTuningConfig = field(default_factory=PostTuningConfig)


class DAP(WorldModel):
    Config = DAPConfig
    stages = (*WorldModel.stages, "finetune")
    config: DAPConfig

    def __init__(self, config: DAPConfig, cameras: tuple[str, ...]) -> None:
        scenes = BevTokenizer(config.tokenizer, config.steps * config.dt) if config.scenes else None
        super().__init__(config, cameras, scenes, CurvatureActions(config.actions, config.dt))

    def finetuner(self, windows: Windows) -> SacBc:
        return SacBc(self, self.config.sac_bc, windows)

    def plan(self, batch: Batch, sampling: Sampling) -> dict[str, Tensor]:
        planned, config = super().plan(batch, sampling), self.config
        if sampling.post_tuning:
            track = self.track(batch["past"])
            planned["poses"] = post_tune(planned["poses"], track, batch.get("lanes"), config.dt, config.post_tuning)
        return planned
