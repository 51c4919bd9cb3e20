"""The planner: memory, intent, command and ego history are the prompt, and trajectory tokens follow."""

from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from tokendrive.config import Sampling, at_least, require
from tokendrive.decode import Draw, generate
from tokendrive.models.compact_va.intent import Intent, IntentConfig
from tokendrive.models.compact_va.memory import Memory, MemoryConfig, MotionEmbedding
from tokendrive.models.compact_va.perception import Perception, PerceptionConfig
from tokendrive.models.planner import Encoding, Planner, PlannerConfig
from tokendrive.nn.encoder import EncoderConfig
from tokendrive.nn.transformer import TransformerConfig, embedding
from tokendrive.sequence import Layout, Prefix, TokenModel, extend
from tokendrive.tokenizers.trajectory import TrajectoryConfig, TrajectoryTokenizer
from tokendrive_data.batches import Batch
from tokendrive_data.clip import Command
from tokendrive_data.window import WindowSpec
from tokendrive_data.windows import Windows


@dataclass
class CompactVAConfig(PlannerConfig):
    variant: Literal["short", "sparse", "dense", "compressed", "discrete", "continuous"] = "discrete"
    command: bool = False
    history_steps: int = 4  # the ego history token spans this many of memory.frame_dt
    history_turns: bool = True  # false hides its steering, which a planner otherwise copies in place of seeing the road
    discount: float = 1.0  # in the loss, each chunk of the horizon counts as this share of the one before
    encoder: EncoderConfig = field(default_factory=EncoderConfig)
    perception: PerceptionConfig = field(default_factory=PerceptionConfig)  # for the `encoder` stage
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    intent: IntentConfig = field(default_factory=IntentConfig)
    backbone: TransformerConfig = field(default_factory=TransformerConfig)
    tokenizer: TrajectoryConfig = field(default_factory=TrajectoryConfig)

    def __post_init__(self) -> None:
        at_least(self, "model", history_steps=1)
        require(0 < self.discount <= 1, f"model.discount={self.discount}: it must be above 0 and at most 1")
        require(not self.backbone.experts, "model.backbone.experts is for the world models")

    def variant_memory(self) -> tuple[MemoryConfig, int]:
        """The rows of the paper's Table I: each one's levels, and the stride between its frames."""
        newest, frames = self.memory.steps[0], sum(self.memory.steps)
        if self.variant in ("short", "sparse", "dense"):
            stride = (frames - 1) // max(newest - 1, 1) if self.variant == "sparse" else 1
            return replace(self.memory, steps=[frames if self.variant == "dense" else newest], ratios=[1]), stride
        return self.memory, 1


class CompactVA(Planner):
    Config = CompactVAConfig
    stages = ("tokenizer", "planner")
    config: CompactVAConfig
    tokenizer: TrajectoryTokenizer

    def __init__(self, config: CompactVAConfig, cameras: tuple[str, ...]) -> None:
        super().__init__(config, cameras)
        width, heads, frame_dt = config.backbone.width, config.backbone.heads, config.memory.frame_dt
        self.tokenizer = TrajectoryTokenizer(config.tokenizer, frame_dt, max(config.history_steps, 3))
        self.tokenizer.requires_grad_(False)
        levels, stride = config.variant_memory()
        self.memory = Memory(levels, config.encoder, len(cameras), width, heads, stride)
        self.history = MotionEmbedding(config.history_steps, frame_dt, width, config.history_turns)
        self.commands = embedding(len(Command), width, std=0.2) if config.command else None
        self.intent = None
        if config.variant in ("discrete", "continuous"):
            steps, dt = config.tokenizer.steps, config.tokenizer.dt
            self.intent = Intent(
                config.intent, self.memory.level_tokens, steps, dt, width, heads, discrete=config.variant == "discrete"
            )
        self.backbone = TokenModel(config.backbone, Layout(self.tokenizer.slots), learned_places=True)
        self.spec = replace(
            self.tokenizer.spec,
            past_steps=max(self.tokenizer.spec.past_steps, self.memory.past_steps),
            cameras=cameras,
            size=config.encoder.size,
            frame_times=self.memory.frame_times,
        )

    @classmethod
    def check_stages(cls, config: CompactVAConfig, stages: list[str]) -> None:
        pretrained = ["tokenizer", "encoder", "tokens", "planner"]
        message = f"stages={stages}: this model's are {list(cls.stages)}, or {pretrained} to pretrain its encoder"
        require(stages in (list(cls.stages), pretrained), message)

    def pretrainer(self) -> Perception:
        return Perception(self.config.perception, self.config.encoder, self.spec, self.config.backbone.width)

    def encoding(self) -> Encoding:
        """Every frame of the full history, so that all variants share one set of shards."""
        levels, encoder = self.config.memory, self.memory.encoder
        times = tuple(levels.frame_dt * age for age in range(1 - sum(levels.steps), 1))
        scenes = WindowSpec(cameras=self.spec.cameras, size=self.spec.size, frame_times=times)
        return Encoding(encoder, lambda frames: encoder(frames).half(), self.spec, scenes)

    def prepare(self, windows: Windows) -> None:
        self.backbone.start_alike(dict.fromkeys(("speed", "steering"), 2 * self.tokenizer.codebook.cpu()))

    def _recall(self, batch: Batch) -> Prefix:
        if "tokens" not in batch:
            return self.memory(batch)
        count, stride = len(self.memory.frame_times), self.memory.stride
        return self.memory.remember(batch["tokens"][:, -1 - (count - 1) * stride :: stride].float(), batch)

    def prompt(self, memory: Prefix, intent: Tensor | None, batch: Batch) -> Prefix:
        tail = [] if intent is None else [intent]
        if self.commands is not None:
            tail.append(torch.nn.functional.embedding(batch["command"], self.commands)[:, None])
        tail.append(self.history(batch["past"][:, -1 - self.config.history_steps :])[:, None])
        return extend(memory, torch.cat([token.float() for token in tail], 1), self.memory.span)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """Equation 3."""
        speed = self.tokenizer.start_speed(batch["past"])
        tokens, _ = self.tokenizer.round_trip(batch["future"], speed)
        memory = self._recall(batch)
        intent, terms = self.intent.learn(memory.tokens, batch, speed) if self.intent else (None, {})
        states = self.backbone(self.prompt(memory, intent, batch), self.backbone.embed(tokens, slice(None)))
        weights = self.config.discount ** torch.arange(self.config.tokenizer.chunks, device=tokens.device)
        losses = self.backbone.cross_entropy(states, tokens, weights / weights.sum())
        trajectory = torch.stack(list(losses.values())).mean()
        return terms | {"loss": trajectory + terms.get("loss", 0), "trajectory": trajectory}

    def plan(self, batch: Batch, sampling: Sampling) -> dict[str, Tensor]:
        memory, intent, notes = self._recall(batch), None, {}
        if self.intent:
            intent, notes["intent_code"] = self.intent.infer(memory.tokens, batch.get("intent"))
        tokens = generate(self.backbone, self.prompt(memory, intent, batch), batch["seed"], Draw.of(sampling))
        speed = self.tokenizer.start_speed(batch["past"]).repeat_interleave(tokens.shape[1])
        return notes | {"poses": self.tokenizer.decode(tokens.flatten(0, 1), speed).unflatten(0, tokens.shape[:2])}
