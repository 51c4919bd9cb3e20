"""The token layout, and the transformer that models it. One layout gives both the loss and the decoding masks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokendrive.nn.transformer import Attend, Layer, Transformer, TransformerConfig, causal, embedding, masked


@dataclass(frozen=True)
class Slot:
    """A run of tokens from one vocabulary. Slots that share a name share that vocabulary."""

    name: str
    codes: int
    length: int = 1
    parallel: bool = False  # predicted in one pass, by learned queries that never see the slot's true tokens


class Layout:
    """Slots in order. A token is its code within its slot; the vocabularies lie end to end in one table."""

    def __init__(self, slots: Sequence[Slot], positions: Sequence[int] | None = None) -> None:
        self.slots = tuple(slots)
        *self.starts, self.length = accumulate((slot.length for slot in slots), initial=0)
        self.positions = list(range(self.length) if positions is None else positions)
        codes = {slot.name: slot.codes for slot in slots}
        *offsets, self.vocabulary_size = accumulate(codes.values(), initial=0)
        self.vocabulary = {name: slice(at, at + codes[name]) for name, at in zip(codes, offsets, strict=True)}
        self.slot_at = [slot for slot in slots for _ in range(slot.length)]

    def places(self, name: str) -> list[int]:
        return [place for place, slot in enumerate(self.slot_at) if slot.name == name]


@dataclass
class Prefix:
    """Continuous tokens ahead of the layout."""

    tokens: Tensor  # [batch, n, width]
    positions: Tensor  # [n], the last being the greatest


def extend(prefix: Prefix | None, tokens: Tensor, start: int | None = None) -> Prefix:
    """The prefix and then these tokens, which take the positions from `start`, by default the next."""
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    if prefix is None:
        return Prefix(tokens.float(), positions)
    positions = positions + (prefix.positions[-1] + 1 if start is None else start)
    return Prefix(torch.cat([prefix.tokens, tokens.float()], 1), torch.cat([prefix.positions, positions]))


class _CrossEntropy(Layer):
    """A layer of its own, so that compiling fuses it and the logits never exist in float32."""

    def forward(self, hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor | None) -> Tensor:
        logits = F.linear(hidden, head).float().flatten(0, 1)
        if weights is None:
            return F.cross_entropy(logits, targets.flatten())
        return (
            (F.cross_entropy(logits, targets.flatten(), reduction="none").view(targets.shape) * weights).sum(1).mean()
        )


class TokenModel(nn.Module):
    offsets: Tensor
    positions: Tensor

    def __init__(self, config: TransformerConfig, layout: Layout, learned_places: bool = False) -> None:
        """With `learned_places`, each place in the layout has an embedding as well as its RoPE position."""
        super().__init__()
        self.layout = layout
        self.transformer = Transformer(config)
        self.table = embedding(layout.vocabulary_size, config.width, std=0.2)
        self.head = embedding(layout.vocabulary_size, config.width)
        self.score = _CrossEntropy()
        self.places = embedding(layout.length, config.width, std=0.2) if learned_places else None
        parallel = {slot.name: slot.length for slot in layout.slots if slot.parallel}
        self.queries = nn.ParameterDict({name: embedding(n, config.width, std=0.2) for name, n in parallel.items()})
        offsets = [layout.vocabulary[slot.name].start for slot in layout.slot_at]
        self.register_buffer("offsets", torch.tensor(offsets), False)
        self.register_buffer("positions", torch.tensor(layout.positions), False)
        for name in layout.vocabulary:
            self.register_buffer(f"{name}_places", torch.tensor(layout.places(name)), False)

    @torch.no_grad()
    def start_alike(self, coordinates: Mapping[str, Tensor]) -> None:
        """Give codes that lie near each other [codes, axes] like embeddings, which saves learning each on its own."""
        random = torch.Generator().manual_seed(0)
        for name, x in coordinates.items():
            frequencies, phases = torch.randn(x.shape[1] + 1, self.head.shape[1], generator=random).split(x.shape[1])
            features = (x @ frequencies + math.tau * phases).sin().to(self.head.device)
            self.table[self.layout.vocabulary[name]].mul_(0.25).add_(0.3 * features)
            self.head[self.layout.vocabulary[name]].mul_(0.25).add_(0.03 * features)

    def embed(self, tokens: Tensor, places: Tensor | slice) -> Tensor:
        x = F.embedding(tokens + self.offsets[places], self.table)
        return x if self.places is None else x + self.places[places]

    def logits(self, hidden: Tensor, name: str) -> Tensor:
        """Over the slot's own vocabulary, so that no other token can be learned or drawn."""
        return F.linear(hidden, self.head[self.layout.vocabulary[name]]).float()

    def sequence(self, prefix: Prefix | None, embedded: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The prefix and the layout's first tokens as one sequence, its positions, and the whole layout's."""
        if prefix is None:
            return embedded, self.positions[: embedded.shape[1]], self.positions
        positions = self.positions + prefix.positions[-1] + 1
        x = torch.cat([prefix.tokens, embedded], 1)
        return x, torch.cat([prefix.positions, positions[: embedded.shape[1]]]), positions

    def forward(self, prefix: Prefix | None, embedded: Tensor) -> dict[str, Tensor]:
        """For each slot name, the hidden states [batch, n, width] that predict its tokens.

        `embedded` is the whole layout's tokens. Without a prefix nothing predicts the very first, and it is left out.
        """
        layout = self.layout
        x, positions, layout_positions = self.sequence(prefix, embedded)
        lead = x.shape[1] - layout.length
        attend: Attend = causal
        if self.queries:
            x, positions, attend = self._with_queries(x, positions, layout_positions, lead)
        last = x.shape[1] - lead + bool(lead)
        hidden = self.transformer(x, positions, attend, last if lead else 0)
        sizes = [len(self.get_buffer(f"{name}_places")) for name in self.queries]
        main, *blocks = hidden.split([last - sum(sizes), *sizes], 1)
        states = dict(zip(self.queries, blocks, strict=True))
        for name in layout.vocabulary:
            if name not in states:
                places = self.get_buffer(f"{name}_places")
                states[name] = main.index_select(1, places if lead else places[name == layout.slots[0].name :] - 1)
        return states

    def _with_queries(self, x: Tensor, positions: Tensor, at: Tensor, lead: int) -> tuple[Tensor, Tensor, Attend]:
        """Append the parallel slots' queries, which see what precedes their slot and each other. None sees them."""
        places = [self.get_buffer(f"{name}_places").view(-1, len(queries)) for name, queries in self.queries.items()]
        queries = torch.cat([q.repeat(len(p), 1) for q, p in zip(self.queries.values(), places, strict=True)])
        starts = torch.cat([p[:, :1].expand_as(p).flatten() for p in places])[:, None]
        mask = torch.cat([torch.arange(x.shape[1], device=x.device) < lead + starts, starts == starts.T], 1)
        positions = torch.cat([positions, *(at[p.flatten()] for p in places)])
        return torch.cat([x, queries.expand(len(x), -1, -1)], 1), positions, partial(_attend_with_queries, mask)

    def cross_entropy(
        self, states: dict[str, Tensor], tokens: Tensor, weights: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Each slot name's mean loss, or its sum with `weights` [n] over its tokens."""
        losses = {}
        for name, hidden in states.items():
            targets = tokens[:, self.get_buffer(f"{name}_places")[-hidden.shape[1] :]]
            losses[name] = self.score(hidden, self.head[self.layout.vocabulary[name]], targets, weights)
        return losses


def _attend_with_queries(mask: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    main = q.shape[2] - len(mask)
    return torch.cat([causal(q[:, :, :main], k[:, :, :main], v[:, :, :main]), masked(q[:, :, main:], k, v, mask)], 2)
