"""The sequential reader, for shards that cannot seek. It runs without end, so ranks take equal steps."""

import itertools
import random
import tarfile
from collections.abc import Iterator

import numpy as np
import torch

from tokendrive_data.batches import Batch, as_item, seed_of
from tokendrive_data.clip import Clip
from tokendrive_data.errors import UserError
from tokendrive_data.sample import field_order
from tokendrive_data.windows import Windows

SHUFFLE_WINDOWS = 1000


class StreamedItems(torch.utils.data.IterableDataset[Batch]):
    def __init__(self, windows: Windows, seed: int, rank: int, ranks: int) -> None:
        self.windows, self.seed, self.rank, self.ranks = windows, seed, rank, ranks

    def __iter__(self) -> Iterator[Batch]:
        import webdataset

        worker = torch.utils.data.get_worker_info()
        index, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        reader, readers = self.rank * workers + index, self.ranks * workers
        rng = random.Random(seed_of(self.seed, reader))
        for epoch in itertools.count():
            shuffle = webdataset.shuffle(SHUFFLE_WINDOWS, initial=SHUFFLE_WINDOWS, rng=rng)
            for number, clip in shuffle(self._read(self._share(epoch, reader, readers))):
                yield as_item(self.windows.cut(number, clip), rng.getrandbits(63), number)

    def _share(self, epoch: int, reader: int, readers: int) -> np.ndarray:
        """An equal run of the windows, with shards in this epoch's order, however few and uneven the shards are."""
        dataset = self.windows.dataset
        turns = np.random.default_rng([self.seed, epoch]).permutation(len(dataset.shard_names))
        order = np.argsort(turns[dataset.shard_of[self.windows.clips]], kind="stable")
        return np.array_split(np.resize(order, max(len(order), readers)), readers)[reader]

    def _read(self, numbers: np.ndarray) -> Iterator[tuple[int, Clip]]:
        from webdataset.tariterators import group_by_keys, tar_file_expander

        dataset, clips = self.windows.dataset, self.windows.clips
        for shard, group in itertools.groupby(numbers.tolist(), lambda number: dataset.shard_of[clips[number]]):
            wanted = {int(clip): list(found) for clip, found in itertools.groupby(group, clips.__getitem__)}
            name = f"{dataset.shard_names[shard]}.tar"
            with dataset.store.open(name) as file:
                samples = group_by_keys(tar_file_expander([{"url": name, "stream": file}]))
                try:
                    for number, sample in enumerate(samples, int(np.searchsorted(dataset.shard_of, shard))):
                        if number in wanted:
                            fields = sorted((key for key in sample if not key.startswith("__")), key=field_order)
                            clip = dataset.clip(number, fields=[sample[key] for key in fields])
                            yield from ((window, clip) for window in wanted.pop(number))
                        if not wanted:
                            break
                except tarfile.TarError:
                    pass  # reported below, as is a tar that merely ends early
            if wanted:
                raise UserError(f"shard {dataset.store.path}/{name} is damaged. Copy or import the dataset again.")
