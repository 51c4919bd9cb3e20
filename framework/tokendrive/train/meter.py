"""Training figures, summed on the device between log lines so that no step waits for the host."""

import time

import torch
from torch import Tensor

from tokendrive.ranks import Ranks


class Meter:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.restart()

    def restart(self) -> None:
        self._sums: dict[str, Tensor] = {}
        self._counts: dict[str, int] = {}
        self._windows, self._waited = 0, 0.0
        self._since = self._idle_since = time.perf_counter()

    def batch_came(self, windows: int) -> None:
        self._waited += time.perf_counter() - self._idle_since
        self._windows += windows

    def add(self, terms: dict[str, Tensor]) -> None:
        for name, value in terms.items():
            self._sums[name] = self._sums[name] + value if name in self._sums else value.float()
            self._counts[name] = self._counts.get(name, 0) + 1
        self._idle_since = time.perf_counter()

    def skip(self, seconds: float) -> None:
        """Leave out time that went to validation or saving."""
        self._since += seconds
        self._idle_since += seconds

    def read(self) -> dict[str, float]:
        """The figures of all ranks since the last reading. Every rank must call it."""
        ranks, values = self.ranks, {}
        flat = ranks.sum(torch.cat([total.flatten() for total in self._sums.values()]))
        for (name, like), total in zip(
            self._sums.items(), flat.split([t.numel() for t in self._sums.values()]), strict=True
        ):
            if like.ndim == 0:
                values[f"train/{name}"] = total.item() / (self._counts[name] * ranks.size)
            else:
                values[f"codes/{name}_used"] = total.count_nonzero().item()
                values[f"codes/{name}_perplexity"] = torch.special.entr(total / total.sum()).sum().exp().item()
        elapsed = time.perf_counter() - self._since
        values["speed/windows_per_s"] = self._windows * ranks.size / elapsed
        values["speed/data_wait_share"] = ranks.sum(torch.tensor(self._waited)).item() / ranks.size / elapsed
        self.restart()
        return values
