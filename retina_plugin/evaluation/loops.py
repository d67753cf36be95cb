"""Validation and test loops whose scores don't depend on the batch size.

A batch is padded to its largest image, which changes the scores near the others' edges. These loops
split a batch wherever the image size changes. They predict a large image by tiles, and score it
whole. They also give a crowd the room that a config's usual cap denies it.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from mmdet.registry import LOOPS
from mmdet.structures import DetDataSample
from mmengine.dataset import pseudo_collate
from mmengine.runner import BaseLoop, TestLoop, ValLoop, autocast

from retina_plugin.compat.training import without_losses
from retina_plugin.config.input import input_of
from retina_plugin.data.samples.tiled import LargeImage
from retina_plugin.evaluation.budget import NOTABLE, room_in
from retina_plugin.evaluation.extra_views import ExtraViews
from retina_plugin.evaluation.metric import retina_metrics
from retina_plugin.progress import progress
from retina_plugin.runtime.boxes import Boxes
from retina_plugin.runtime.cap import can_grow, default_cap, last_stage, nms_of, with_cap
from retina_plugin.runtime.path import DEFAULT_THRESHOLD, Rules, Sight, by_tiles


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


class _Region(NamedTuple):
    """A window on a large image, which `detect` can cut into smaller ones."""

    x1: int
    y1: int
    x2: int
    y2: int

    @property
    def size(self) -> tuple[int, int]:
        return self.x2 - self.x1, self.y2 - self.y1

    def within(self, window: np.ndarray) -> tuple[int, ...]:
        return tuple((window + self[:2] * 2).tolist())


def _step(loop: Any, stage: str, batch: Any) -> list[Any]:
    """The batch's outputs. A sample that a limit may have cut short is marked as `capped`."""
    model = loop.runner.model
    with autocast(enabled=loop.fp16), with_cap(model, loop.cap, loop.confident) as short:
        outputs = getattr(model, f'{stage}_step')(batch)
    for sample in outputs if loop.cap else ():
        scores = getattr(getattr(sample, 'pred_instances', None), 'scores', None)
        if scores is not None and (any(short) or (scores >= loop.confident).sum() >= loop.cap):
            sample.set_metainfo(dict(capped=True))
    return without_losses(outputs, getattr(loop, f'{stage}_loss'))


def _sight(sample: DetDataSample, no_data: np.ndarray | None) -> Sight:
    size = tuple(sample.get('ori_shape', (0, 0))[1::-1])
    given = np.flip(sample.get('img_shape', (0, 0))[:2])
    # Resizing rounds a side up by half a pixel at most.
    padded = (
        all(size) and (given > np.multiply(size, sample.get('scale_factor', np.inf)) + 0.75).any()
    )
    found = replace(Boxes.of_instances(sample.pred_instances), capped=sample.get('capped', False))
    return Sight(found, no_data, size if padded else None)


def _whole(loop: Any, stage: str, batch: Any) -> list[Any]:
    """Each image's sample. One with more than upright boxes, such as masks, stays as it came."""
    rules = Rules(view_cap=loop.cap, input=loop.input)
    # First, so that a hook which keeps the features has those of the batch itself.
    extras = ExtraViews(rules, partial(_step, loop, stage)).of_batch(batch)
    outputs = _step(loop, stage, batch)
    for sample, extra in zip(outputs, extras):
        instances = getattr(sample, 'pred_instances', {})
        has_boxes_only = set(instances.keys()) == {'bboxes', 'scores', 'labels'}
        if has_boxes_only and instances['bboxes'].shape[-1] == 4:
            found = rules.seen(_sight(sample, sample.pop('no_data', None)))
            found = rules.kept(rules.joined(found, extra))
            sample.pred_instances = found.as_instances().to(instances['scores'].device)
    return outputs


def _by_tiles(loop: Any, stage: str, image: LargeImage) -> DetDataSample:
    """A whole image's sample. Hooks with a method `after_tiles` get each batch's outputs."""

    def look(windows: Iterable[Any]) -> Iterator[Sight]:
        while batch := list(itertools.islice(windows, loop.dataloader.batch_size or 1)):
            outputs = _step(loop, stage, pseudo_collate(list(map(image.sample, batch))))
            loop.runner.call_hook('after_tiles', outputs=outputs)
            yield from map(_sight, outputs, (image.raster(each).read()[1] for each in batch))

    region, shape = _Region(*image.info['region']), (image.info['height'], image.info['width'])
    bar = partial(progress, 'Tiles')
    rules = Rules(image.tile, view_cap=loop.cap, input=loop.input)
    extra = ExtraViews(rules, partial(_step, loop, stage)).of_large_image(image)
    found = rules.kept(rules.joined(by_tiles(region, look, rules, bar), extra))
    return DetDataSample(
        metainfo=dict(image.info, ori_shape=shape, img_shape=shape, capped=found.capped),
        pred_instances=found.moved(region.x1, region.y1).as_instances(),
    )


@torch.no_grad()
def _run_iter(loop: Any, stage: str, idx: int, batch: Any) -> None:
    large = batch.get('large_image')
    for part in [batch] * len(large) if large else runs_of_one_size(batch):
        loop.runner.call_hook(f'before_{stage}_iter', batch_idx=idx, data_batch=part)
        # A large image is taken out of the batch, so that only one's pixels are held.
        outputs = [_by_tiles(loop, stage, large.pop(0))] if large else _whole(loop, stage, part)
        loop.evaluator.process(data_samples=outputs, data_batch=part)
        loop.runner.call_hook(
            f'after_{stage}_iter', batch_idx=idx, data_batch=part, outputs=outputs
        )


class _Capping(BaseLoop):
    """Settles how many boxes a view may give, before each run.

    Args:
        max_detections: The cap, in place of the one that suits the model and the data.
    """

    cap: int | None = None
    confident = DEFAULT_THRESHOLD  # A cap that cuts off a box with this score is reported.
    evaluator: Any

    def __init__(self, *args: Any, max_detections: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.max_detections = max_detections
        self.input = input_of(getattr(self.runner, 'cfg', None) or {})  # For its extra views.

    def run(self) -> Any:
        metrics, stage = retina_metrics(self.evaluator), last_stage(self.runner.model)
        configured = None if stage is None else stage.test_cfg['max_per_img']
        self.cap = self.max_detections or configured
        for metric in metrics:
            metric.nms = nms_of(self.runner.model)
        # Any other metric is a benchmark's, and goes with the config's cap.
        if metrics and configured and can_grow(stage) and not self.max_detections:
            room = room_in(self.dataloader.dataset) or configured
            self.cap = default_cap(configured, min(room, metrics[0].max_detections or room))
            self.confident = NOTABLE if self.cap > configured else DEFAULT_THRESHOLD
        return super().run()  # type: ignore[safe-super]


@LOOPS.register_module()
class UnpaddedValLoop(_Capping, ValLoop):
    """`ValLoop`, with each image scored as it would be alone, and a `TiledDataset` by tiles."""

    def run_iter(self, idx: int, data_batch: Any) -> None:
        _run_iter(self, 'val', idx, data_batch)


@LOOPS.register_module()
class UnpaddedTestLoop(_Capping, TestLoop):
    """`TestLoop`, with each image scored as it would be alone, and a `TiledDataset` by tiles."""

    def run_iter(self, idx: int, data_batch: Any) -> None:
        _run_iter(self, 'test', idx, data_batch)
