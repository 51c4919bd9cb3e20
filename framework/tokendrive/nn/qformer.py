"""The Q-former: learned queries summarise one image's tokens, through joint attention in the manner of MMDiT."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokendrive.nn.transformer import Layer, SwiGLU, masked


class _Stream(nn.Module):
    """One stream's half of a block. The condition scales and shifts both of its norms."""

    def __init__(self, width: int, heads: int, updated: bool) -> None:
        super().__init__()
        self.heads, self.head_width = heads, width // heads
        self.modulation = nn.Linear(width, (4 if updated else 2) * width)
        nn.init.zeros_(self.modulation.weight)
        nn.init.zeros_(self.modulation.bias)
        self.qkv = nn.Linear(width, (3 if updated else 2) * width, bias=False)
        if updated:
            self.out = nn.Linear(width, width, bias=False)
            self.ffn = SwiGLU(width, 2 * width)

    def project(self, x: Tensor, condition: Tensor) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        modulation = self.modulation(condition)[:, None].split(x.shape[-1], -1)
        qkv = self.qkv(_modulate(x, *modulation[:2])).unflatten(-1, (-1, self.heads, self.head_width))
        return qkv.transpose(1, 3).unbind(2), modulation[2:]

    def update(self, x: Tensor, attended: Tensor, modulation: tuple[Tensor, ...]) -> Tensor:
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.ffn(_modulate(x, *modulation))


def _modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:]), 1 + scale)


class _JointBlock(Layer):
    """Queries and observations have their own weights and attend as one set. The last block updates only queries."""

    def __init__(self, width: int, heads: int, last: bool) -> None:
        super().__init__()
        self.last = last
        self.queries, self.observations = _Stream(width, heads, True), _Stream(width, heads, not last)

    def forward(self, queries: Tensor, observations: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        (q, k, v), query_modulation = self.queries.project(queries, condition)
        (*seen_q, seen_k, seen_v), seen_modulation = self.observations.project(observations, condition)
        k, v = torch.cat([k, seen_k], 2), torch.cat([v, seen_v], 2)
        if not self.last:
            observations = self.observations.update(observations, masked(seen_q[0], k, v), seen_modulation)
        return self.queries.update(queries, masked(q, k, v), query_modulation), observations


class QFormer(nn.Module):
    def __init__(self, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_JointBlock(width, heads, depth == layers - 1) for depth in range(layers))

    def forward(self, queries: Tensor, observations: Tensor, condition: Tensor) -> Tensor:
        """Queries [n, d], observations [images, tokens, d] and a condition [images, d] to [images, n, d].

        The condition both joins the set, as a part of each query, and modulates every block.
        """
        queries, condition = queries + condition[:, None].float(), F.silu(condition)
        for block in self.blocks:
            queries, observations = block(queries, observations, condition)
        return queries
