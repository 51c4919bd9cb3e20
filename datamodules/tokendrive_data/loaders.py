"""DataLoaders over a list of windows."""

from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from tokendrive_data.batches import Batch, Items, TrainingOrder, seed_of
from tokendrive_data.options import DataOptions
from tokendrive_data.stream import StreamedItems
from tokendrive_data.windows import Windows


@dataclass(frozen=True)
class Loading:
    """How one rank loads."""

    batch_size: int
    seed: int = 0
    rank: int = 0
    ranks: int = 1
    workers: int = 0
    pin_memory: bool = False

    def _loader(self, items: Any, **how: Any) -> DataLoader[Batch]:
        return DataLoader(items, num_workers=self.workers, pin_memory=self.pin_memory, **how)

    def training(self, windows: Windows, options: DataOptions, start: int = 0) -> DataLoader[Batch]:
        """Endless batches, after the `start` windows that all ranks together have already trained on."""
        if options.reader == "stream":
            items = StreamedItems(windows, seed_of(self.seed, start), self.rank, self.ranks)
            return self._loader(items, batch_size=self.batch_size)
        order = TrainingOrder(windows, options.shuffle_shards, self.seed, start, self.batch_size, self.rank, self.ranks)
        return self._loader(Items(windows, self.seed), batch_sampler=order)

    def once(self, windows: Windows) -> DataLoader[Batch]:
        """This rank's share of one pass. Shares are not padded, so no collective may run inside the loop."""
        share = range(len(windows) * self.rank // self.ranks, len(windows) * (self.rank + 1) // self.ranks)
        keys = [(number, None) for number in share]
        return self._loader(Items(windows, self.seed), sampler=keys, batch_size=self.batch_size)
