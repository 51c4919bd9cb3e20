"""The one transformer: Llama's blocks, with RoPE from explicit positions and attention that the caller chooses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokendrive.config import at_least, require
from tokendrive.nn.moe import MoE
from tokendrive.precision import product_dtype

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # queries, keys and values [batch, heads, tokens, head width]


@dataclass
class TransformerConfig:
    layers: int = 12
    width: int = 768
    heads: int = 12
    kv_heads: int = 0  # 0 is as many as `heads`
    ffn_width: int = 2048
    rope_base: float = 10_000.0
    dropout: float = 0.0
    experts: int = 0  # feed-forward networks of `ffn_width` in each layer; 0 is a dense model
    active_experts: int = 2  # for each token

    def __post_init__(self) -> None:
        at_least(self, "model.backbone", layers=1, width=2, heads=1, kv_heads=0, ffn_width=1, rope_base=1)
        require(self.width % (2 * self.heads) == 0, "model.backbone.width must be a multiple of twice its heads")
        require(self.heads % (self.kv_heads or 1) == 0, "model.backbone.heads must be a multiple of its kv_heads")
        require(0 <= self.dropout < 1, "model.backbone.dropout must be from 0 to just under 1")
        routed = not self.experts or 1 <= self.active_experts <= self.experts
        require(routed, "model.backbone.active_experts must be from 1 to model.backbone.experts")


def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.is_cpu and q.shape[2] > 1000:  # its kernel is a sixth faster with each head's rows together
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape[1] != k.shape[1])


def masked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """With no mask, every token sees every other."""
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=q.shape[1] != k.shape[1])


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


def embedding(*shape: int, std: float = 0.02) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * std)


class Layer(nn.Module):
    """A repeated block: the unit of compilation and of activation checkpointing."""


class SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate_up = nn.Linear(width, 2 * hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


class Block(Layer):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.heads, self.kv_heads = config.heads, config.kv_heads or config.heads
        self.head_width = config.width // config.heads
        self.attention_norm = nn.RMSNorm(config.width, 1e-6)
        self.qkv = nn.Linear(config.width, (self.heads + 2 * self.kv_heads) * self.head_width, bias=False)
        self.out = nn.Linear(config.width, config.width, bias=False)
        self.ffn_norm = nn.RMSNorm(config.width, 1e-6)
        sizes = (config.width, config.ffn_width)
        self.ffn = MoE(*sizes, config.experts, config.active_experts) if config.experts else SwiGLU(*sizes)
        self.dropout = config.dropout

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend, last: int = 0) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.head_width))  # [batch, tokens, heads, width]
        qk, v = qkv.split([self.heads + self.kv_heads, self.kv_heads], 2)
        qk = torch.addcmul(qk * cos, qk.unflatten(-1, (2, -1)).flip(-2).flatten(-2), sin)
        q, k = qk.transpose(1, 2).split([self.heads, self.kv_heads], 1)
        attended = attend(q, k, v.transpose(1, 2)).transpose(1, 2).flatten(2)
        if last:
            x, attended = x[:, -last:], attended[:, -last:]
        x = x + F.dropout(self.out(attended), self.dropout, self.training)
        return x + F.dropout(self.ffn(self.ffn_norm(x)), self.dropout, self.training)


class Transformer(nn.Module):
    frequencies: Tensor
    signs: Tensor
    graphable = True  # whether a step needs nothing from the host, and so can be a CUDA graph

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        if config.experts:
            self.graphable = False
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.width, 1e-6)
        half = config.width // config.heads // 2
        self.register_buffer("frequencies", (config.rope_base ** -(torch.arange(half) / half)).repeat(2), False)
        self.register_buffer("signs", torch.tensor([-1.0, 1.0]).repeat_interleave(half), False)

    def forward(
        self, x: Tensor, positions: Tensor, attend: Attend | Sequence[Attend] = causal, last: int = 0
    ) -> Tensor:
        """Embeddings [batch, tokens, width] at `positions` [tokens] to hidden states, or to only the `last` few.

        `attend` may be given layer by layer, as a cache does.
        """
        angles = positions[:, None, None] * self.frequencies  # float32: autocast lowers only matrix products
        cos, sin = angles.cos().to(product_dtype(x)), (angles.sin() * self.signs).to(product_dtype(x))
        for depth, block in enumerate(self.blocks):
            final = depth == len(self.blocks) - 1
            x = block(x, cos, sin, attend if callable(attend) else attend[depth], last if final else 0)
        return self.norm(x)
