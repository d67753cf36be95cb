"""A data loader whose batches depend only on the seed, the rank and the step.

Stock augmentation draws on random streams that live in the workers and can't be saved. Seeding
each batch makes a resumed run see what an unbroken one would, with any number of workers.
"""

import itertools
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader


def derive_seed(*parts: int) -> int:
    """A 32-bit seed that is unrelated to the seed of any other `parts`."""
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


def seed_host(seed: int) -> None:
    """Seed Python's, numpy's and torch's CPU generators."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


class Batch(NamedTuple):
    """What a worker is asked for."""

    indices: list[int]
    seed: int


class SeededBatches:
    """A batch sampler that gives each batch its seed, and can start part of the way through."""

    def __init__(self, batches: Any, seed: int, rank: int, endless: bool) -> None:
        self.batches, self.seed, self.rank, self.endless = batches, seed, rank, endless
        self.sampler = getattr(batches, 'sampler', None)  # DistSamplerSeedHook looks here.
        self.first_step = 0  # The step of the pass's first batch.
        self.skip = 0  # Batches already trained on. Their images are not read.

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Batch]:
        numbered = enumerate(self._passes() if self.endless else self.batches, self.first_step)
        for step, indices in itertools.islice(numbered, self.skip, None):
            yield Batch(indices, derive_seed(self.seed, self.rank, step, 0))

    def _passes(self) -> Iterator[list[int]]:
        for epoch in itertools.count():
            if self.sampler is not None and hasattr(self.sampler, 'set_epoch'):
                self.sampler.set_epoch(epoch)
            yield from self.batches


class SeededDataset:
    """Reads a `Batch` under its seed. Hooks that inspect or change the data set see through it."""

    def __init__(self, dataset: Any) -> None:
        vars(self)['_dataset'] = dataset

    def __getitems__(self, batch: Batch) -> list[Any]:
        seed_host(batch.seed)
        return [self._dataset[index] for index in batch.indices]

    def __getitem__(self, index: int) -> Any:
        return self._dataset[index]

    def __len__(self) -> int:
        return len(self._dataset)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return SeededDataset, (self._dataset,)


def seeded_loader(loader: DataLoader, batches: SeededBatches) -> DataLoader:
    """A loader with the settings of `loader` that reads `batches`."""
    settings = (
        'num_workers collate_fn pin_memory timeout worker_init_fn multiprocessing_context '
        'prefetch_factor persistent_workers'
    )
    dataset: Any = SeededDataset(loader.dataset)
    kept: dict[str, Any] = {name: getattr(loader, name) for name in settings.split()}
    return DataLoader(dataset, batch_sampler=batches, **kept)  # type: ignore[arg-type]
