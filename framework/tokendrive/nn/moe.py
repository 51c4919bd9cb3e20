"""A sparse mixture of SwiGLU experts, which drops no token."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokendrive.precision import product_dtype


class MoE(nn.Module):
    """All experts share one parameter, so an expert with no tokens has a zero gradient, and no rank waits for it."""

    def __init__(self, width: int, hidden: int, experts: int, active: int) -> None:
        super().__init__()
        self.active = active
        self.router = nn.Parameter(torch.randn(width, experts) * 0.02)
        self.gate_up = nn.Parameter((2 * torch.rand(experts, 2 * hidden, width) - 1) * width**-0.5)
        self.down = nn.Parameter((2 * torch.rand(experts, width, hidden) - 1) * hidden**-0.5)
        self.routing: tuple[Tensor, Tensor] | None = None  # the last pass's mean probabilities and counts, by window

    def forward(self, x: Tensor) -> Tensor:
        """[batch, tokens, width] to the same."""
        device = x.device.type
        with torch.autocast(device, enabled=False):  # in bf16, near ties would route by rounding
            probabilities = (x.float() @ self.router).softmax(-1)
        weights, chosen = probabilities.topk(self.active)
        counts = (chosen[..., None] == torch.arange(len(self.down), device=x.device)).sum((1, 2))
        self.routing = probabilities.mean(1), counts
        if self.active > 1:  # a lone weight of 1 would give the router no gradient
            weights = weights / weights.sum(-1, keepdim=True)

        order, sizes = chosen.flatten().argsort(stable=True), counts.sum(0)
        x = x.to(product_dtype(x))
        gate, up = _by_expert(x.flatten(0, 1).index_select(0, order // self.active), self.gate_up, sizes).chunk(2, -1)
        outputs = _by_expert(F.silu(gate) * up, self.down, sizes)
        outputs = torch.empty_like(outputs).index_copy(0, order, outputs).view(*chosen.shape, -1)
        return (outputs * weights[..., None].to(outputs.dtype)).sum(2)


def _by_expert(x: Tensor, weights: Tensor, sizes: Tensor) -> Tensor:
    """Each run of rows through its own expert. In bf16 on a GPU that is one kernel, which needs no host."""
    if x.is_cuda and x.dtype == torch.bfloat16 and not (weights.shape[1] % 8 or weights.shape[2] % 8):
        return F.grouped_mm(x, weights.to(x.dtype).mT, offs=sizes.cumsum(0, dtype=torch.int32))
    return torch.cat([F.linear(rows, weight) for rows, weight in zip(x.split(sizes.tolist()), weights, strict=True)])


def routing_terms(model: nn.Module) -> dict[str, Tensor]:
    """Of the last pass: the Switch Transformer's `balance` loss, which is 1 at an even load, and each expert's use.

    The loss is taken within each window, so it does not depend on how a batch is split.
    """
    layers = [layer for layer in model.modules() if isinstance(layer, MoE)]
    routings = [layer.routing for layer in layers if layer.routing]
    for layer in layers:
        layer.routing = None
    if not routings:
        return {}
    probabilities, counts = (torch.stack(part) for part in zip(*routings, strict=True))  # [layers, batch, experts]
    balance = (probabilities * counts / counts.float().mean(-1, keepdim=True)).sum(-1).mean()
    return {"balance": balance} | {f"experts_{depth}": use for depth, use in enumerate(counts.sum(1))}
