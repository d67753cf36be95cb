"""A model's detections in validation and testing, by the same rules as in `predict`."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from mmdet.structures import DetDataSample
from mmengine.dataset import pseudo_collate
from torch import nn

from retina_plugin.data.samples.tiled import LargeImage
from retina_plugin.evaluation.batches import Batch
from retina_plugin.evaluation.capping import with_cap
from retina_plugin.evaluation.extra_views import ExtraViews
from retina_plugin.evaluation.instances import as_instances, boxes_of
from retina_plugin.progress import progress
from retina_plugin.runtime.images.input import Input
from retina_plugin.runtime.path import DEFAULT_THRESHOLD, Rules, Sight, by_tiles

Step = Callable[[Batch], list[Any]]  # From a batch to a sample for each of its images.


class _Region(NamedTuple):
    """A window on a large image, which `by_tiles` can cut into smaller ones."""

    x1: int
    y1: int
    x2: int
    y2: int

    @property
    def size(self) -> tuple[int, int]:
        return self.x2 - self.x1, self.y2 - self.y1

    def within(self, window: np.ndarray) -> tuple[int, ...]:
        return tuple((window + self[:2] * 2).tolist())


@dataclass(frozen=True)
class CappedModel:
    """A model that gives up to `cap` boxes for an image or a tile.

    Attributes:
        step: Runs `model`.
        input: The model's, for its extra views.
        confident: A sample that may have lost a box with this score is marked as `capped`.
    """

    model: nn.Module
    step: Step
    input: Input = Input()
    cap: int | None = None
    confident: float = DEFAULT_THRESHOLD

    def on_views(self, batch: Batch) -> list[Any]:
        """The network's own samples, with the mark."""
        with with_cap(self.model, self.cap, self.confident) as ran_short:
            outputs = self.step(batch)
        if not self.cap:
            return outputs
        with_boxes = [sample for sample in outputs if len(_scores_of(sample))]
        if len(ran_short) != len(with_boxes):  # NMS did not run just once for each of them.
            ran_short = [any(ran_short)] * len(with_boxes)
        for sample, is_short in zip(with_boxes, ran_short):
            scores = _scores_of(sample)
            if is_short or (len(scores) >= self.cap and scores.min() >= self.confident):
                sample.set_metainfo(dict(capped=True))
        return outputs

    def on_whole_images(self, batch: Batch) -> list[Any]:
        """Each image's sample. One with more than upright boxes, such as masks, stays as it is."""
        rules = Rules(view_cap=self.cap, input=self.input)
        # First, so that a hook which keeps the features has those of the batch itself.
        extras = ExtraViews(rules, self.on_views).of_batch(batch)
        outputs = self.on_views(batch)
        for sample, extra in zip(outputs, extras):
            instances = getattr(sample, 'pred_instances', {})
            has_boxes_only = set(instances.keys()) == {'bboxes', 'scores', 'labels'}
            if has_boxes_only and instances['bboxes'].shape[-1] == 4:
                found = rules.seen(_sight(sample, sample.pop('no_data', None)))
                found = rules.kept(rules.joined(found, extra))
                sample.pred_instances = as_instances(found).to(instances['scores'].device)
        return outputs

    def on_large_image(self, image: LargeImage, on_tiles: Step, batch_size: int) -> DetDataSample:
        """The whole image's sample. `on_tiles` stands for `on_views`, on each batch of tiles."""

        def look(windows: Iterable[Any]) -> Iterator[Sight]:
            while batch := list(itertools.islice(windows, batch_size)):
                outputs = on_tiles(pseudo_collate([image.sample(window) for window in batch]))
                for sample, window in zip(outputs, batch):
                    yield _sight(sample, no_data=image.raster(window).read()[1])

        region = _Region(*image.info['region'])
        rules = Rules(image.tile, view_cap=self.cap, input=self.input)
        extra = ExtraViews(rules, self.on_views).of_large_image(image)
        found = by_tiles(region, look, rules, partial(progress, 'Tiles'))
        found = rules.kept(rules.joined(found, extra))
        shape = image.info['height'], image.info['width']
        return DetDataSample(
            metainfo=dict(image.info, ori_shape=shape, img_shape=shape, capped=found.capped),
            pred_instances=as_instances(found.moved(region.x1, region.y1)),
        )


def _scores_of(sample: Any) -> Any:
    return getattr(getattr(sample, 'pred_instances', None), 'scores', ())


def _sight(sample: DetDataSample, no_data: np.ndarray | None) -> Sight:
    size = tuple(sample.get('ori_shape', (0, 0))[1::-1])
    given = np.flip(sample.get('img_shape', (0, 0))[:2])
    # Resizing rounds a side up by half a pixel at most.
    is_padded = (
        all(size) and (given > np.multiply(size, sample.get('scale_factor', np.inf)) + 0.75).any()
    )
    found = replace(boxes_of(sample.pred_instances), capped=sample.get('capped', False))
    return Sight(found, no_data, size if is_padded else None)
