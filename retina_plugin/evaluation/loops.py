"""Validation and test loops whose scores don't depend on the batch size.

A batch is padded to its largest image, which changes the scores near the others' edges. These loops
split a batch wherever the image size changes.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from mmdet.registry import LOOPS
from mmengine.runner import TestLoop, ValLoop


def runs_of_one_size(batch: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The batch in parts, in order: distributed scoring gathers results by position."""
    augmented = isinstance(batch['inputs'][0], list | tuple)  # TTA: a batch for each view.
    views = batch['inputs'] if augmented else [batch['inputs']]
    start = 0
    for _, run in itertools.groupby([view.shape for view in image] for image in zip(*views)):
        part = slice(start, start := start + len(list(run)))
        yield {
            key: [view[part] for view in value] if augmented else value[part]
            for key, value in batch.items()
        }


@LOOPS.register_module()
class UnpaddedValLoop(ValLoop):
    """`ValLoop`, with each image scored as it would be alone."""

    def run_iter(self, idx: int, data_batch: Any) -> None:
        for part in runs_of_one_size(data_batch):
            super().run_iter(idx, part)


@LOOPS.register_module()
class UnpaddedTestLoop(TestLoop):
    """`TestLoop`, with each image scored as it would be alone."""

    def run_iter(self, idx: int, data_batch: Any) -> None:
        for part in runs_of_one_size(data_batch):
            super().run_iter(idx, part)
