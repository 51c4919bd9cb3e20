"""AdamW, and Muon for the matrices of linear layers, convolutions and experts."""

from collections import defaultdict
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from tokendrive.config import Schedule
from tokendrive.nn.moe import MoE

MOMENTUM = 0.95


def make_optimizer(model: nn.Module, schedule: Schedule) -> torch.optim.Optimizer:
    muon = schedule.optimizer == "muon"
    layers = {weight for layer in model.modules() for weight in _matrices(layer) if muon}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if p.ndim > 1 and p not in layers], "weight_decay": schedule.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    if muon:
        groups.append({"params": [p for p in trained if p in layers], "weight_decay": schedule.weight_decay})
    return (Muon if muon else torch.optim.AdamW)(groups, betas=schedule.betas, fused=True)


def _matrices(layer: nn.Module) -> list[Tensor]:
    if isinstance(layer, MoE):
        return [layer.gate_up, layer.down]
    return [layer.weight] if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d) else []


def orthogonalize(x: Tensor) -> Tensor:
    """Bring the singular values of matrices [n, rows, columns] near 1, by five Newton-Schulz steps.

    Each step multiplies by a polynomial of the Gram matrix, so all five are taken on that small square.
    """
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT).mT
    x = x.double() if x.is_cuda else x  # that square would not survive TF32, which some containers turn on
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-12)
    gram = x @ x.mT
    steps: list[Tensor] = []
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
                    update = p.grad.lerp(momentum.lerp_(p.grad, 1 - MOMENTUM), MOMENTUM)
                    update = update if p.ndim == 3 else update.flatten(1)[None]  # experts come as a stack
                    by_shape[update.shape].append((p, update))
                    p.grad = None  # AdamW leaves it alone
            for shape, pairs in by_shape.items():
                parameters, updates = zip(*pairs, strict=True)
                for p, update in zip(parameters, orthogonalize(torch.cat(updates)).split(shape[0]), strict=True):
                    p.mul_(1 - group["lr"] * group["weight_decay"])
                    p.sub_(update.reshape(p.shape), alpha=0.2 * group["lr"] * max(shape[1:]) ** 0.5)
        super().step()
        return loss
