"""Storing weights that will not change again in the form that plans fastest."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokendrive.nn.moe import MoE
from tokendrive.nn.transformer import Block, Layer
from tokendrive.precision import keep_freed_memory
from tokendrive.sequence import TokenModel

STRIP = 16  # outputs in each strip of a matrix
FEW_ROWS = 16
LARGE = 1 << 17  # a smaller matrix stays in the processor's cache

Product = Callable[[Tensor], Tensor]


def store_for_planning(model: nn.Module, bf16: bool) -> None:
    """In bf16, round the matrices once and not at every step. On a CPU, keep large ones in strips as well."""
    keep_freed_memory()
    for layer in model.modules():
        for linear in layer.modules() if isinstance(layer, Layer) else ():
            if isinstance(linear, nn.Linear) and bf16:
                linear.bfloat16()
            elif isinstance(linear, nn.Linear) and isinstance(layer, Block) and linear.weight.is_cpu:
                linear.forward = _product(linear.weight)  # type: ignore[method-assign, assignment]
        if isinstance(layer, MoE) and bf16:  # but not its router
            layer.gate_up.data, layer.down.data = layer.gate_up.bfloat16(), layer.down.bfloat16()
        elif isinstance(layer, TokenModel) and bf16:
            layer.head.data = layer.head.bfloat16()
        elif isinstance(layer, TokenModel) and layer.head.is_cpu:
            heads = {name: _product(layer.head[codes]) for name, codes in layer.layout.vocabulary.items()}
            layer.logits = partial(_by_name, heads)  # type: ignore[method-assign]


def _by_name(products: dict[str, Product], x: Tensor, name: str) -> Tensor:
    return products[name](x)


def _product(weight: Tensor) -> Product:
    if weight.numel() < LARGE:
        return partial(F.linear, weight=weight)
    strips = F.pad(weight.detach(), (0, 0, 0, -len(weight) % STRIP)).unflatten(0, (-1, STRIP)).mT.contiguous()
    return partial(_by_strips, weight, strips)


def _by_strips(weight: Tensor, strips: Tensor, x: Tensor) -> Tensor:
    """A decoding step has few rows, and BLAS multiplies those by narrow strips twice as fast as by the whole matrix."""
    *leading, width = x.shape
    if x.numel() > FEW_ROWS * width:
        return F.linear(x, weight)
    product = torch.bmm(x.reshape(-1, width).expand(strips.shape[0], -1, -1), strips)
    product = product.transpose(0, 1).reshape(*leading, -1)
    return product[..., : weight.shape[0]] if weight.shape[0] % STRIP else product
