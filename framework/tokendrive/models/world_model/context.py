"""The continuous tokens ahead of the scenes and actions: long memory, intent, command and ego state, each optional."""

import torch.nn.functional as F
from torch import Tensor, nn

from tokendrive.models.compact_va.intent import Intent
from tokendrive.models.compact_va.memory import Memory, MotionEmbedding
from tokendrive.models.world_model.config import WorldModelConfig
from tokendrive.nn.transformer import embedding
from tokendrive.sequence import Prefix, extend
from tokendrive.tokenizers.controls import present_speed
from tokendrive_data.batches import Batch
from tokendrive_data.clip import Command


class Context(nn.Module):
    def __init__(self, config: WorldModelConfig, cameras: tuple[str, ...]) -> None:
        super().__init__()
        width, heads = config.backbone.width, config.backbone.heads
        self.commands = embedding(len(Command), width, std=0.2) if config.command else None
        self.ego = MotionEmbedding(config.history, config.dt, width) if config.ego_state else None
        self.memory = None
        if config.long_memory:
            self.memory = Memory(config.memory, config.encoder, len(cameras), width, heads)
            self.intent = Intent(
                config.intent, self.memory.level_tokens, config.steps, config.dt, width, heads, discrete=True
            )

    def recall(self, batch: Batch, learn: bool = False) -> tuple[Prefix | None, dict[str, Tensor]]:
        """The memory and its intent token, with the intent's losses if it is to `learn`, and otherwise its code."""
        if self.memory is None:
            return None, {}
        memory = self.memory(batch)
        if learn:
            speed = present_speed(batch["past"][:, -5:], self.memory.config.frame_dt)
            intent, terms = self.intent.learn(memory.tokens, batch, speed)
        else:
            intent, code = self.intent.infer(memory.tokens, batch.get("intent"))
            terms = {"intent_code": code}
        return extend(memory, intent, self.memory.span), terms

    def forward(self, recalled: Prefix | None, command: Tensor, track: Tensor) -> Prefix | None:
        prefix = recalled
        if self.commands is not None:
            prefix = extend(prefix, F.embedding(command, self.commands)[:, None])
        if self.ego is not None:
            prefix = extend(prefix, self.ego(track)[:, None])
        return prefix
