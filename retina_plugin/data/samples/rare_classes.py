"""`RareClassSampler`: an epoch of the usual length, in which rare classes come up more often."""

from collections import Counter
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any

import numpy as np
from mmdet.registry import DATA_SAMPLERS
from mmengine.dataset import DefaultSampler


@DATA_SAMPLERS.register_module()
class RareClassSampler(DefaultSampler):
    """AP counts every class alike, and a short run leaves the rare ones half learned.

    An image is drawn in proportion to one over the square root of how many images have its rarest
    class (Gupta et al., 2019). `ClassBalancedDataset` does that by making an epoch longer.

    Args:
        most: No image is drawn more than this many times as often as another.
    """

    def __init__(self, dataset: Any, most: float = 3.0, **kwargs: Any) -> None:
        super().__init__(dataset, **kwargs)
        classes = [_classes_in(dataset.get_data_info(index)) for index in range(len(dataset))]
        images = Counter(label for own in classes for label in own)
        commonest = max(images.values(), default=1)
        rarest = np.array([min(map(images.__getitem__, own), default=commonest) for own in classes])
        weights = np.sqrt(commonest / rarest).clip(max=most)
        self.draws = weights * (len(weights) / max(weights.sum(), 1e-9))  # An epoch, on average.

    def __iter__(self) -> Iterator[int]:
        if not self.shuffle:
            return super().__iter__()
        rng = np.random.default_rng([self.seed, self.epoch])
        order = rng.permutation(len(self.draws))
        # Evenly spaced marks draw each image within one of its mean number of times.
        marks = np.arange(len(order)) + rng.random()
        drawn = order.take(np.searchsorted(np.cumsum(self.draws[order]), marks), mode='clip')
        return islice(
            cycle(rng.permutation(drawn).tolist()), self.rank, self.total_size, self.world_size
        )


def _classes_in(info: dict[str, Any]) -> set[int]:
    return {one['bbox_label'] for one in info.get('instances', ()) if not one.get('ignore_flag')}
