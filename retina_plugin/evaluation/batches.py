"""Batches in which every image is shown to the network as it would be alone.

A batch is padded to its largest image, which changes the scores near the others' edges. So images
of like shapes are read together, and a batch is split wherever the padded size changes.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from mmengine.dataset import DefaultSampler
from torch.utils.data import DataLoader

from retina_plugin.data.samples.transport import SlotLoader

Batch = dict[str, Any]  # From `pseudo_collate`. With TTA, each value has a list for each view.


class ShapeSampler(DefaultSampler):
    """Gives the images in the data set's order, or by shape. Ranks take them in turn.

    Attributes:
        order: The data set's index of each image in turn, or None for its own order.
    """

    order: list[int] | None = None

    def sort_by_shape(self) -> None:
        """By aspect ratio, which is what resizing keeps, and then by size."""
        dataset: Any = self.dataset
        infos = map(dataset.get_data_info, range(len(dataset)))
        sizes = [(info.get('width') or 1, info.get('height') or 1) for info in infos]
        keys = [(height / width, width) for width, height in sizes]
        self.order = sorted(range(len(keys)), key=keys.__getitem__)

    def __iter__(self) -> Iterator[int]:
        places = super().__iter__()
        return places if self.order is None else map(self.order.__getitem__, places)


def scoring_loader(stock: DataLoader) -> DataLoader:
    """A loader like `stock` that can be sorted by shape. One of a user's own kind stays."""
    sampler: Any = stock.sampler
    if type(stock) is not DataLoader or type(sampler) is not DefaultSampler:
        return stock
    can_sort = hasattr(stock.dataset, 'get_data_info') and not stock.drop_last
    if can_sort and not sampler.shuffle and (stock.batch_size or 1) > 1:
        sampler = ShapeSampler(stock.dataset, shuffle=False, seed=0, round_up=sampler.round_up)
    return SlotLoader.like(
        stock,
        stock.dataset,
        sampler=sampler,
        batch_size=stock.batch_size,
        drop_last=stock.drop_last,
    )


def runs_of_one_size(batch: Batch, divisor: int = 1) -> Iterator[Batch]:
    """The batch in parts, whose images have one size once padded to a multiple of `divisor`.

    The order is kept, as distributed scoring gathers results by position.
    """
    padded_sizes = (
        [math.ceil(side / divisor) for view in image for side in view.shape[-2:]]
        for image in zip(*_by_view(batch))
    )
    start = 0
    for _, run in itertools.groupby(padded_sizes):
        stop = start + len(list(run))
        yield part_of(batch, slice(start, stop))
        start = stop


def part_of(batch: Batch, images: slice) -> Batch:
    if _is_augmented(batch):
        return {key: [view[images] for view in views] for key, views in batch.items()}
    return {key: values[images] for key, values in batch.items()}


def length_of(batch: Batch) -> int:
    return len(_by_view(batch)[0])


def pixels_an_image(batch: Batch) -> int:
    """For a batch of one size."""
    return max(math.prod(view[0].shape[-2:]) for view in _by_view(batch))


def _by_view(batch: Batch) -> list[Any]:
    return batch['inputs'] if _is_augmented(batch) else [batch['inputs']]


def _is_augmented(batch: Batch) -> bool:
    return isinstance(batch['inputs'][0], list | tuple)
