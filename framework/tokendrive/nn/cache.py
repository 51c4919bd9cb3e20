"""The preallocated key-value cache, in which all samples of a window share one copy of its prompt."""

from functools import partial

import torch
from torch import Tensor

from tokendrive.nn.transformer import Attend, TransformerConfig, causal, masked


class KVCache:
    """Each window has one sequence of entries: its prompt, then step 0 of every sample, then step 1, and so on.

    A mask keeps each sample to the prompt and its own entries. So the samples decode as one short sequence,
    and a step reads each key once, however many samples there are.
    """

    def __init__(self, config: TransformerConfig, batch: int, prompt: int, samples: int, steps: int, like: Tensor):
        self.prompt, self.samples = prompt, samples
        self.capacity = -(-(prompt + samples * steps) // 16) * 16  # fused kernels want aligned masks
        shape = (config.layers, 2, batch, config.kv_heads or config.heads, self.capacity, config.width // config.heads)
        self.entries = [layer.unbind() for layer in like.new_zeros(shape)]
        self._plain = like.is_cpu and like.dtype == torch.float32  # there, plain products beat the fused kernel
        if self._plain:  # and are fastest with the keys stored transposed
            self.entries = [(keys.view(keys.mT.shape).mT, values) for keys, values in self.entries]
        self._places = torch.arange(self.capacity, device=like.device)
        self._step = (self._places - prompt).div(samples, rounding_mode="floor")  # negative in the prompt
        owner = (self._places - prompt) % samples
        mine = (self._step < 0) | (owner == torch.arange(samples, device=like.device)[:, None])
        self._mine = like.new_zeros(mine.shape).masked_fill(~mine, -torch.inf)

    def prefill(self) -> list[Attend]:
        def attend(keys: Tensor, values: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys[:, :, : self.prompt], values[:, :, : self.prompt] = k, v
            return causal(q, k, v)

        return [partial(attend, *layer) for layer in self.entries]

    def extend(self, step: Tensor, count: int, upto: int | None, together: bool = False) -> list[Attend]:
        """Attention for `count` steps from `step`, whose tokens come in the cache's order.

        `upto` is the step after them, where the host knows it; None reads the whole cache, as a CUDA graph must.
        Steps that are `together` see each other both ways.
        """
        end = self.capacity if upto is None else self.prompt + upto * self.samples
        places = self._places[: count * self.samples] + (self.prompt + step * self.samples)
        newest = step + (self._places[count - 1].expand(count) if together else self._places[:count])
        mask = torch.where(self._step[:end] <= newest[:, None, None], self._mine[:, :end], -torch.inf).flatten(0, 1)

        def attend(keys: Tensor, values: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys.index_copy_(2, places, k)
            values.index_copy_(2, places, v)
            keys, values = keys[:, :, :end], values[:, :, :end]
            if self._plain and count == 1:
                return _by_products(q, keys, values, mask)
            return masked(q, keys.contiguous() if self._plain else keys, values, mask)

        return [partial(attend, *layer) for layer in self.entries]


def _by_products(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    grouped = q.reshape(*keys.shape[:2], -1, q.shape[-1]) * q.shape[-1] ** -0.5
    scores = (grouped @ keys.mT).unflatten(2, (-1, len(mask))).add_(mask)
    return (scores.softmax(-1).flatten(2, 3) @ values).view(q.shape)
