"""A data loader whose batches depend only on the seed, the rank and the step.

Stock augmentation draws on random streams that live in the workers and can't be saved. Seeding
each batch makes a resumed run see what an unbroken one would, with any number of workers.
"""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch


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
    extra: Sequence[Any] = ()  # Indices into `SeededDataset`'s second data set.


class SeededBatches:
    """A batch sampler that gives each batch its seed, and can start part of the way through."""

    def __init__(self, batches: Any, seed: int, rank: int, endless: bool) -> None:
        self.batches = batches
        self.seed = seed
        self.rank = rank
        self.endless = endless
        self.sampler = getattr(batches, 'sampler', None)  # DistSamplerSeedHook looks here.
        self.first_step = 0  # The step of the pass's first batch.
        self.skip = 0  # Batches already trained on. Their images are not read.
        self.extra: Callable[[int], Sequence[Any]] | None = None  # By step, for `Batch.extra`.
        # Endless batches pause every so many steps, so that no worker reads past that point.
        self.stretch: int | None = None
        self._rest: Iterator[tuple[int, list[int]]] | None = None

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Batch]:
        if self._rest is None or not self.stretch:
            numbered = enumerate(self._passes() if self.endless else self.batches, self.first_step)
            self._rest = itertools.islice(numbered, self.skip, None)
        for step, indices in self._rest:
            extra = self.extra(step) if self.extra else ()
            yield Batch(indices, derive_seed(self.seed, self.rank, step, 0), extra)
            if self.stretch and (step + 1) % self.stretch == 0:
                return

    def _passes(self) -> Iterator[list[int]]:
        for epoch in itertools.count():
            if self.sampler is not None and hasattr(self.sampler, 'set_epoch'):
                self.sampler.set_epoch(epoch)
            yield from self.batches


class SeededDataset:
    """Reads a `Batch` under its seed. Hooks that inspect or change the data set see through it."""

    def __init__(self, dataset: Any, extra: Any = None) -> None:
        vars(self).update(_dataset=dataset, _extra=extra)

    def read_extra_from(self, extra: Any) -> None:
        vars(self)['_extra'] = extra

    def __getitems__(self, batch: Batch) -> list[Any]:
        seed_host(batch.seed)
        own = [self._dataset[index] for index in batch.indices]
        return own + [self._extra[index] for index in batch.extra]

    def __getitem__(self, index: int) -> Any:
        return self._dataset[index]

    def __len__(self) -> int:
        return len(self._dataset)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return SeededDataset, (self._dataset, self._extra)
