"""Storing weights that will not change again in the form that plans fastest."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokendrive.nn.transformer import Block, Layer
from tokendrive.precision import keep_freed_memory

STRIP = 16  # outputs in each strip of a matrix
FEW_ROWS = 16
LARGE = 1 << 17  # a smaller matrix stays in the processor's cache


def store_for_planning(model: nn.Module, bf16: bool) -> None:
    """In bf16, round the blocks' matrices once and not at every step. On a CPU, keep large ones in strips as well."""
    keep_freed_memory()
    for layer in model.modules():
        for linear in layer.modules() if isinstance(layer, Layer) else ():
            if not isinstance(linear, nn.Linear):
                continue
            weight = linear.weight
            if bf16:
                linear.bfloat16()
            elif isinstance(layer, Block) and weight.is_cpu and weight.numel() >= LARGE and len(weight) % STRIP == 0:
                strips = weight.detach().unflatten(0, (-1, STRIP)).mT.contiguous()
                linear.forward = partial(_by_strips, weight, strips)  # type: ignore[method-assign]


def _by_strips(weight: Tensor, strips: Tensor, x: Tensor) -> Tensor:
    """A decoding step has few rows, and BLAS multiplies those by narrow strips twice as fast as by the whole matrix."""
    rows = x.flatten(0, -2)
    if len(rows) > FEW_ROWS:
        return F.linear(x, weight)
    return torch.bmm(rows.expand(len(strips), -1, -1), strips).transpose(0, 1).reshape(*x.shape[:-1], -1)
