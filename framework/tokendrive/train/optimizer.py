"""AdamW, and Muon for the matrices of linear and convolutional layers."""

from collections import defaultdict
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from tokendrive.config import Schedule

MOMENTUM = 0.95


def make_optimizer(model: nn.Module, schedule: Schedule) -> torch.optim.Optimizer:
    muon = schedule.optimizer == "muon"
    layers = {layer.weight for layer in model.modules() if muon and isinstance(layer, nn.Linear | nn.Conv2d)}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if p.ndim > 1 and p not in layers], "weight_decay": schedule.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    if muon:
        groups.append({"params": [p for p in trained if p in layers], "weight_decay": schedule.weight_decay})
    return (Muon if muon else torch.optim.AdamW)(groups, betas=schedule.betas, fused=True)


def orthogonalize(x: Tensor) -> Tensor:
    """Bring the singular values of matrices [n, rows, columns] near 1, by five Newton-Schulz steps.

    Each step multiplies by a polynomial of the Gram matrix, so all five are taken on that small square.
    """
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT).mT
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-12)
    gram, steps = x @ x.mT, []
    for _ in range(5):
        gram = steps[-1] @ gram @ steps[-1] if steps else gram
        steps.append(torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315))
        steps[-1].diagonal(dim1=1, dim2=2).add_(3.4445)
    return reduce(torch.matmul, steps) @ x


class Muon(torch.optim.AdamW):
    """Muon for the last group, scaled to AdamW's step so that one learning rate serves all groups.

    torch's own takes no convolution and no other group, and works in bf16, which most CPUs only emulate.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        group, by_shape = self.param_groups[-1], defaultdict(list)
        with torch.no_grad():
            for p in group["params"]:
                if p.grad is not None:
                    if not self.state[p]:  # AdamW loads no state that lacks a step
                        self.state[p].update(step=torch.zeros(()), momentum=torch.zeros_like(p))
                    momentum = self.state[p]["momentum"]
                    update = p.grad.lerp(momentum.lerp_(p.grad, 1 - MOMENTUM), MOMENTUM).flatten(1)
                    by_shape[update.shape].append((p, update))
                    p.grad = None  # AdamW leaves it alone
            for shape, pairs in by_shape.items():
                parameters, updates = zip(*pairs, strict=True)
                for p, update in zip(parameters, orthogonalize(torch.stack(updates)), strict=True):
                    p.mul_(1 - group["lr"] * group["weight_decay"])
                    p.sub_(update.reshape(p.shape), alpha=0.2 * group["lr"] * max(shape) ** 0.5)
        super().step()
        return loss
