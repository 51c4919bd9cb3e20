"""The one sampler: batched, cached, and holding each slot to its own vocabulary."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tokendrive.config import Sampling
from tokendrive.nn.cache import KVCache
from tokendrive.nn.noise import uniform
from tokendrive.precision import product_dtype
from tokendrive.sequence import Prefix, TokenModel

UNKNOWN = -1


@dataclass(frozen=True)
class Draw:
    """How a slot's tokens are drawn, with one temperature for each sample. A temperature of 0 is greedy."""

    temperatures: tuple[float, ...] = (0.0,)
    top_k: int = 0
    top_p: float = 1.0

    @classmethod
    def of(cls, sampling: Sampling) -> "Draw":
        """The greedy plan, then the samples."""
        return cls((0.0, *[sampling.temperature] * sampling.samples), sampling.top_k, sampling.top_p)


def sample(logits: Tensor, noise: Tensor, temperatures: Tensor, draw: Draw) -> Tensor:
    """Logits [..., samples, codes] and uniform noise [..., samples] to codes, by inverting the cumulative sum."""
    if not any(draw.temperatures):
        return logits.argmax(-1)
    ranked, codes = logits.topk(min(draw.top_k or logits.shape[-1], logits.shape[-1]))
    cumulative = (ranked / temperatures.clamp(min=1e-6)[:, None]).softmax(-1).cumsum(-1)
    last = (cumulative < draw.top_p).sum(-1, keepdim=True).clamp(max=ranked.shape[-1] - 1)
    rank = (cumulative < (noise * (temperatures > 0))[..., None] * cumulative.gather(-1, last)).sum(-1, keepdim=True)
    return codes.gather(-1, rank)[..., 0]


class _Decoder:
    """A decode of one shape. Its state lives on the device, so that a step needs no host and can be a CUDA graph."""

    def __init__(self, model: TokenModel, draws: Mapping[str, Draw], x: Tensor, steps: int, dtype: torch.dtype):
        batch, prompt, width = x.shape
        samples = len(next(iter(draws.values())).temperatures)
        self.draws = draws
        self.temperatures = {name: torch.tensor(draw.temperatures, device=x.device) for name, draw in draws.items()}
        self.cache = KVCache(model.transformer.config, batch, prompt, samples, steps, x.new_empty(0, dtype=dtype))
        self.hidden = x.new_zeros(batch, samples, width)
        self.tokens = x.new_zeros(batch, model.layout.length, samples, dtype=torch.long)
        self.noise = x.new_zeros(self.tokens.shape)
        self.positions = torch.zeros_like(model.positions)
        self.given, self.step = self.tokens.new_zeros(()), self.tokens.new_zeros(())
        self.graphs: dict[str, torch.cuda.CUDAGraph] = {}

    def _draw(self, model: TokenModel, name: str, hidden: Tensor, places: Tensor) -> Tensor:
        drawn = sample(model.logits(hidden, name), self.noise[:, places], self.temperatures[name], self.draws[name])
        forced = self.tokens[:, places]
        tokens = torch.where(forced == UNKNOWN, drawn, forced)
        self.tokens.index_copy_(1, places, tokens)
        return tokens

    def _run(self, model: TokenModel, x: Tensor, places: Tensor, upto: int | None, together: bool = False) -> Tensor:
        """x is [batch, places, samples, width], and so is the result."""
        attend = self.cache.extend(self.step, len(places), upto, together)
        positions = self.positions[places].repeat_interleave(x.shape[2])
        return model.transformer(x.flatten(1, 2), positions, attend).view(x.shape)

    def advance(self, model: TokenModel, name: str, count: int, upto: int | None, feed: bool = True) -> None:
        """Draw one token, or a parallel slot's `count`, and run the model on them."""
        places = self.given + self.step + torch.arange(count, device=self.step.device)
        hidden = self.hidden[:, None]
        if name in model.queries:
            queries = model.queries[name].detach()[:, None].expand(len(hidden), -1, *hidden.shape[2:])
            hidden = self._run(model, queries, places, upto, together=True)
        tokens = self._draw(model, name, hidden, places)
        if feed:
            self.hidden.copy_(self._run(model, model.embed(tokens, places[:, None]), places, upto)[:, -1])
            self.step += count

    def replay(self, name: str, advance: Callable[[], None]) -> None:
        """The first step of each kind runs as it is, which warms it up, and is then recorded for the others."""
        if name in self.graphs:
            self.graphs[name].replay()
            return
        advance()
        self.graphs[name] = torch.cuda.CUDAGraph()
        autocast = torch.autocast("cuda", torch.bfloat16, torch.is_autocast_enabled("cuda"), cache_enabled=False)
        stream = torch.cuda.Stream(self.step.device)  # torch's own is on whichever GPU first recorded a graph
        with (
            torch.cuda.device(self.step.device),
            torch.cuda.graph(self.graphs[name], None, stream, "thread_local"),
            autocast,
        ):
            advance()


_graphed: WeakKeyDictionary[TokenModel, tuple[object, _Decoder]] = WeakKeyDictionary()


@torch.no_grad()
def generate(
    model: TokenModel,
    prefix: Prefix | None,
    seeds: Tensor,
    draw: Draw | Mapping[str, Draw],
    tokens: Tensor | None = None,
    given: int = 0,
) -> Tensor:
    """Complete the layout for each window and sample: [batch, samples, length].

    `tokens` [batch, length] may stop short of the layout's end, and decoding stops there too. Its first `given`
    join the prompt. Of the rest, those that are not UNKNOWN are forced. `draw` may differ by slot name.
    """
    layout, device = model.layout, seeds.device
    if tokens is None:
        tokens = seeds.new_full((len(seeds), layout.length), UNKNOWN)
    end = tokens.shape[1]
    draws = dict.fromkeys(layout.vocabulary, draw) if isinstance(draw, Draw) else dict(draw)
    x, positions, layout_positions = model.sequence(prefix, model.embed(tokens[:, :given], slice(given)))
    dtype = product_dtype(x)

    graphs = device.type == "cuda" and model.transformer.graphable
    shape = (x.shape, end - given, dtype, draws, model.head.data_ptr())
    if graphs and model in _graphed and _graphed[model][0] == shape:
        decoder = _graphed[model][1]
    else:
        _graphed.pop(model, None)
        decoder = _Decoder(model, draws, x, end - given, dtype)
        if graphs:
            _graphed[model] = shape, decoder

    samples = decoder.tokens.shape[2]
    decoder.tokens[:, :end] = tokens[..., None]
    decoder.noise.copy_(uniform(seeds, "decode", samples * layout.length).unflatten(1, (samples, -1)).transpose(1, 2))
    decoder.positions.copy_(layout_positions)
    decoder.given.fill_(given)
    decoder.step.zero_()
    decoder.hidden.copy_(model.transformer(x, positions, decoder.cache.prefill(), last=1))
    place = given
    while place < end:
        slot = layout.slot_at[place]
        count = slot.length if slot.parallel else 1
        place += count
        if graphs and place < end:
            decoder.replay(slot.name, partial(decoder.advance, model, slot.name, count, None))
        else:
            decoder.advance(model, slot.name, count, None if graphs else place - given, feed=place < end)
    return decoder.tokens[:, :end].transpose(1, 2).clone()
