"""Validation and test loops whose scores don't depend on the batch size.

They run a batch in parts of one shape, predict a large image by tiles and score it whole, and give
a crowd the room that a config's usual cap denies it.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from mmdet.registry import LOOPS
from mmengine.device import get_device
from mmengine.logging import print_log
from mmengine.runner import BaseLoop, TestLoop, ValLoop, autocast

from retina_plugin.compat.training import without_losses
from retina_plugin.config.input import input_of
from retina_plugin.errors import may_be_out_of_memory
from retina_plugin.evaluation.batches import (
    Batch,
    ShapeSampler,
    length_of,
    part_of,
    pixels_an_image,
    runs_of_one_size,
    scoring_loader,
)
from retina_plugin.evaluation.budget import NOTABLE, room_in
from retina_plugin.evaluation.capping import can_grow, last_stage, nms_of
from retina_plugin.evaluation.detecting import CappedModel, Step
from retina_plugin.evaluation.instances import boxes_of
from retina_plugin.evaluation.metric import RetinaMetric, retina_metrics
from retina_plugin.evaluation.proposals import watch_proposals
from retina_plugin.models.fast.fallback import foreign_code
from retina_plugin.ops.fast.paths import takes_gpu_path
from retina_plugin.runtime.boxes import Boxes
from retina_plugin.runtime.cap import default_cap
from retina_plugin.runtime.path import DEFAULT_THRESHOLD

# Two images of 800 x 1333. More are no faster on a CPU, where running out of memory ends the run.
_CPU_PIXELS = 2_200_000


class _Unpadded(BaseLoop):
    """What the two loops share.

    Args:
        max_detections: The cap, in place of the one that suits the model and the data.
    """

    stage: str
    evaluator: Any
    fp16: bool
    dataloader: Any

    def __init__(self, *args: Any, max_detections: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.max_detections = max_detections
        self.dataloader = scoring_loader(self.dataloader)
        self._most_that_fit: int | None = None  # Known once the device has run out of memory.
        model_input = input_of(getattr(self.runner, 'cfg', None) or {})
        self._scored = CappedModel(self.runner.model, self._step, model_input)
        self._uncapped: CappedModel | None = None  # For what `predict` would draw past the cap.

    def run(self) -> Any:
        sampler = self.dataloader.sampler
        if isinstance(sampler, ShapeSampler):
            sampler.order = None
            # Only our metric can put the images back in order.
            if retina_metrics(self.evaluator) == list(self.evaluator.metrics):
                sampler.sort_by_shape()
        return super().run()  # type: ignore[safe-super]

    def _prepare(self) -> None:
        """At the first batch, as a hook may have changed the loader or the model until then."""
        metrics = retina_metrics(self.evaluator)
        sampler = self.dataloader.sampler
        for metric in metrics:
            metric.nms = nms_of(self.runner.model)
            metric.order = sampler.order if isinstance(sampler, ShapeSampler) else None
        self._settle_cap(metrics)

    def _settle_cap(self, metrics: list[RetinaMetric]) -> None:
        model = self.runner.model
        head = last_stage(model)
        configured = None if head is None else head.test_cfg['max_per_img']
        cap = self.max_detections or configured
        self._scored = CappedModel(model, self._step, self._scored.input, cap)
        self._uncapped = None
        # Any other metric is a benchmark's, and goes with the config's cap.
        if self.max_detections or not (metrics and configured and can_grow(head)):
            return
        metric = metrics[0]
        room = room_in(self.dataloader.dataset)
        lifted = default_cap(configured, min(room.boxes, metric.max_detections or room.boxes))
        confident = NOTABLE if lifted > configured else DEFAULT_THRESHOLD
        with_room = replace(self._scored, cap=lifted, confident=confident)
        if room.is_needed:
            self._scored = with_room
        elif metric.report_dir and lifted > configured:
            self._scored = replace(self._scored, confident=metric.lowest_threshold)
            self._uncapped = with_room

    @torch.no_grad()
    def run_iter(self, idx: int, data_batch: Any) -> None:
        def begin(part: Batch) -> None:
            self.runner.call_hook(f'before_{self.stage}_iter', batch_idx=idx, data_batch=part)

        def on_whole_images(part: Batch) -> list[Any]:
            begin(part)
            return self._on_whole_images(part)

        def end(part: Batch, outputs: list[Any]) -> None:
            self.evaluator.process(data_samples=outputs, data_batch=part)
            self._look_past_cap(part, outputs)
            self.runner.call_hook(
                f'after_{self.stage}_iter', batch_idx=idx, data_batch=part, outputs=outputs
            )

        if idx == 0:
            self._prepare()
        if 'large_image' not in data_batch:
            for run in runs_of_one_size(data_batch, self._padding_divisor()):
                for part, outputs in self._in_parts_that_fit(on_whole_images, run):
                    end(part, outputs)
            return
        batch_size = self.dataloader.batch_size or 1
        while data_batch['large_image']:
            begin(data_batch)
            image = data_batch['large_image'].pop(0)  # So that only one's pixels are held.
            end(data_batch, [self._scored.on_large_image(image, self._on_tiles, batch_size)])

    def _step(self, batch: Batch) -> list[Any]:
        with autocast(enabled=self.fp16):
            outputs = getattr(self.runner.model, f'{self.stage}_step')(batch)
        return without_losses(outputs, getattr(self, f'{self.stage}_loss'))

    def _on_whole_images(self, batch: Batch) -> list[Any]:
        if self._uncapped is None:
            return self._scored.on_whole_images(batch)
        # A two-stage model's proposals may run out before its cap is reached.
        with watch_proposals(self.runner.model) as are_short:
            outputs = self._scored.on_whole_images(batch)
        if len(are_short) != len(outputs):  # There were several views of each.
            are_short = [any(are_short)] * len(outputs)
        for sample in itertools.compress(outputs, are_short):
            sample.set_metainfo(dict(capped=True))
        return outputs

    def _on_tiles(self, tiles: Batch) -> list[Any]:
        """Hooks with a method `after_tiles` get the outputs."""
        samples = []
        for _, outputs in self._in_parts_that_fit(self._scored.on_views, tiles):
            self.runner.call_hook('after_tiles', outputs=outputs)
            samples += outputs
        return samples

    def _padding_divisor(self) -> int:
        """The preprocessor's. It is 1 where code that is not stock's may pad in another way."""
        model = getattr(self.runner.model, 'module', self.runner.model)
        written_in = getattr(getattr(model, 'predict', None), '__module__', '')
        if not written_in.startswith('mmdet.') or any(foreign_code(model.data_preprocessor)):
            return 1
        return getattr(model.data_preprocessor, 'pad_size_divisor', 1)

    def _in_parts_that_fit(self, step: Step, batch: Batch) -> Iterator[tuple[Batch, list[Any]]]:
        """Each part with its outputs. The parts are halved if the device runs out of memory."""
        done = 0
        while done < length_of(batch):
            part = part_of(batch, slice(done, done + self._part_length(batch)))
            try:
                outputs = step(part)
            except RuntimeError as error:
                if length_of(part) == 1 or not may_be_out_of_memory(error):
                    raise
                self._most_that_fit = length_of(part) // 2
                print_log(f'Out of memory: scoring {self._most_that_fit} at a time.', 'current')
                continue
            done += length_of(part)
            yield part, outputs

    def _part_length(self, batch: Batch) -> int:
        if takes_gpu_path(torch.device(get_device())):
            return self._most_that_fit or length_of(batch)
        return max(1, _CPU_PIXELS // pixels_an_image(batch))

    def _look_past_cap(self, batch: Batch, outputs: list[Any]) -> None:
        """Predict again each image in which the cap may have cut off what `predict` draws."""
        if self._uncapped is None:
            return
        uncapped: list[Boxes | None] = [None] * len(outputs)
        for place, sample in enumerate(outputs):
            if sample.get('capped'):
                (again,) = self._uncapped.on_whole_images(part_of(batch, slice(place, place + 1)))
                found = boxes_of(again.pred_instances)
                uncapped[place] = replace(found, capped=again.get('capped', False))
        for metric in retina_metrics(self.evaluator):
            metric.add_uncapped(uncapped)


@LOOPS.register_module()
class UnpaddedValLoop(_Unpadded, ValLoop):
    """`ValLoop`, with each image scored as it would be alone, and a `TiledDataset` by tiles."""

    stage = 'val'


@LOOPS.register_module()
class UnpaddedTestLoop(_Unpadded, TestLoop):
    """`TestLoop`, with each image scored as it would be alone, and a `TiledDataset` by tiles."""

    stage = 'test'
