"""Getting a batch from a loader's worker to the main process.

Torch gives every tensor, however small, a new file in /dev/shm, and passes its descriptor over a
socket. That takes longer than decoding the image, and a full /dev/shm ends in a bus error.

Here a batch is one pickle, whose large arrays lie in a slot of anonymous shared memory. That is not
in /dev/shm, and is used again once nothing refers to the batch. What has no place there is sent in
the pickle itself, which is slower and always works.
"""

import io
import mmap
import multiprocessing
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, get_worker_info

_ROOM_FOR_A_SAMPLE = 16 << 20  # Bytes of address space. Only those that are written take memory.
_LARGEST_SLOT = 512 << 20
_LARGE = 1 << 16  # Smaller arrays, such as labels, can be kept without holding on to a slot.
_ALIGNMENT = 64
_IN_USE = 2  # The batch of this step, and that of the last one until it is replaced.
_SETTINGS = (
    'num_workers',
    'collate_fn',
    'pin_memory',
    'timeout',
    'worker_init_fn',
    'multiprocessing_context',
    'generator',
    'prefetch_factor',
    'persistent_workers',
)


class SlotLoader(DataLoader):
    """A `DataLoader` whose workers send their batches through slots. It yields what torch's does.

    Attributes:
        samples_in_a_batch: What a slot is sized for.
    """

    samples_in_a_batch = 1

    @classmethod
    def like(cls, loader: DataLoader, dataset: Any, **sampling: Any) -> 'SlotLoader':
        """One with the settings of `loader`, for another data set or other batches."""
        settings = {name: getattr(loader, name) for name in _SETTINGS}
        rebuilt = cls(dataset, **sampling, **settings)
        rebuilt.samples_in_a_batch = getattr(loader.batch_sampler, 'batch_size', None) or 1
        return rebuilt

    def __iter__(self) -> Any:
        _keep_freed_memory()
        if not self.num_workers or sys.platform != 'linux':  # Only Linux has a /dev/shm to fill.
            return super().__iter__()
        collate = self.collate_fn
        # Each set of workers has slots of its own, as a hook may read the loader during an epoch.
        self.collate_fn = _Sender(collate, [self._new_slots() for _ in range(self.num_workers)])
        try:
            return super().__iter__()
        finally:
            self.collate_fn = collate

    def _new_slots(self) -> list['_Slot']:
        context = self.multiprocessing_context or multiprocessing
        if context.get_start_method() != 'fork':  # Anonymous memory can only be inherited.
            return []
        count = (self.prefetch_factor or 0) + _IN_USE
        size = min(self.samples_in_a_batch * _ROOM_FOR_A_SAMPLE, _LARGEST_SLOT)
        return [_Slot(size) for _ in range(count)]


def _keep_freed_memory() -> None:
    """Have glibc use an image's memory for the next one, here and in the workers forked from here.

    It hands back to the system what is over twice the largest block, of up to 32 MiB, that it has
    yet freed. Faulting those pages in again takes as long as decoding and resizing together.
    """
    np.empty(31 << 20, np.uint8)


class _Slot:
    """Memory for one batch. One worker takes it, and the main process frees it."""

    by_id: 'weakref.WeakValueDictionary[int, _Slot]' = weakref.WeakValueDictionary()

    def __init__(self, size: int) -> None:
        self.memory = mmap.mmap(-1, size)  # The first byte says whether it is taken.
        self._owner = os.getpid()
        self.by_id[id(self)] = self

    @property
    def is_taken(self) -> bool:
        return bool(self.memory[0])

    def take(self) -> None:
        self.memory[0] = 1

    def lend(self) -> memoryview:
        """Its bytes. The slot is free again when the last array that is made of them has gone."""
        loan = np.frombuffer(self.memory, np.uint8)
        weakref.finalize(loan, self._free)
        return loan.data

    def _free(self) -> None:
        if os.getpid() == self._owner:  # A process that is forked later has a copy of the loan.
            self.memory[0] = 0


class _Sender:
    """The collate function that workers run: the loader's own, and then the packing."""

    def __init__(self, collate: Callable[[Any], Any], slots_by_worker: list[list[_Slot]]) -> None:
        self.collate = collate
        self.slots_by_worker = slots_by_worker

    def __call__(self, samples: Any) -> '_Parcel':
        worker: Any = get_worker_info()
        free_slots = (slot for slot in self.slots_by_worker[worker.id] if not slot.is_taken)
        return _Parcel(self.collate(samples), next(free_slots, None))


class _Parcel:
    """A packed batch. Torch's queue pickles it, and unpickling gives the batch itself."""

    def __init__(self, batch: Any, slot: _Slot | None) -> None:
        self.slot = slot
        self.spans: list[slice] = []
        stream = io.BytesIO()
        _TensorPickler(stream, protocol=5, buffer_callback=self._stays_in_pickle).dump(batch)
        self.pickled = stream.getvalue()
        if slot is not None and self.spans:
            slot.take()

    def _stays_in_pickle(self, buffer: pickle.PickleBuffer) -> bool:
        """Copy an array's bytes to the slot, unless they are few or don't fit."""
        content = buffer.raw()
        used = self.spans[-1].stop if self.spans else 1
        start = used + -used % _ALIGNMENT
        span = slice(start, start + len(content))
        if self.slot is None or len(content) < _LARGE or span.stop > len(self.slot.memory):
            return True
        self.slot.memory[span] = content
        self.spans.append(span)
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self.pickled, id(self.slot), self.spans)


def _unpack(pickled: bytes, slot_id: int, spans: list[slice]) -> Any:
    content = _Slot.by_id[slot_id].lend() if spans else memoryview(b'')
    return pickle.loads(pickled, buffers=[content[span] for span in spans])


class _TensorPickler(pickle.Pickler):
    """Pickles a plain tensor's bytes as a NumPy array, which can be sent apart from the pickle."""

    def reducer_override(self, value: Any) -> Any:
        if not _is_plain_tensor(value):
            return NotImplemented
        content = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).numpy()
        layout = value.storage_offset(), tuple(value.shape), value.stride()
        return _tensor_of, (content, value.dtype, layout)


def _is_plain_tensor(value: Any) -> bool:
    """Whether its bytes, dtype and strides are all that there is to it."""
    if type(value) is not Tensor or not value.is_cpu or value.layout != torch.strided:
        return False
    return not (value.requires_grad or value.is_quantized or value.is_nested or value.is_complex())


def _tensor_of(content: np.ndarray, dtype: torch.dtype, layout: tuple[Any, ...]) -> Tensor:
    storage = torch.from_numpy(content).untyped_storage()
    return torch.empty(0, dtype=dtype).set_(storage, *layout)
