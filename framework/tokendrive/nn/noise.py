"""Random numbers that depend only on a window's seed, and so not on its batch, its rank or the device."""

import zlib

import torch
from torch import Tensor


def _shift(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << (64 - bits)) - 1)


def uniform(seeds: Tensor, purpose: str, count: int) -> Tensor:
    """[batch, count] draws from the open interval (0, 1): SplitMix64, in wrapping int64 arithmetic."""
    counter = torch.arange(1, count + 1, device=seeds.device) + (zlib.crc32(purpose.encode()) << 30)
    x = seeds[:, None] + counter * -0x61C8864680B583EB
    x = (x ^ _shift(x, 30)) * -0x40A7B892E31B1A47
    x = (x ^ _shift(x, 27)) * -0x6B2FB644ECCEEE15
    return (_shift(x, 41) + 0.5) / 2**23


def normal(seeds: Tensor, purpose: str, count: int) -> Tensor:
    return torch.special.ndtri(uniform(seeds, purpose, count))
