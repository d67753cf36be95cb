"""A model's extra views in validation and testing, which join the main view as in `predict`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from mmdet.structures import DetDataSample

from retina_plugin.data.samples.tiled import LargeImage
from retina_plugin.evaluation.instances import boxes_of
from retina_plugin.runtime.extra_views import ZoomedPart, rule_for
from retina_plugin.runtime.images.raster import open_raster
from retina_plugin.runtime.images.resizing import resize
from retina_plugin.runtime.path import ExtraBoxes, Rules, Sight, look_in_extra_views


@dataclass(frozen=True)
class ExtraViews:
    """Gives what `rules.joined` takes. If `rules.input` has no extra views, nothing is read.

    Args:
        step: Runs the model on a batch, and gives its samples.
    """

    rules: Rules
    step: Callable[[dict[str, Any]], list[Any]]

    def of_batch(self, batch: dict[str, Any]) -> list[ExtraBoxes]:
        """For each whole image of a loader's batch."""
        is_augmented = isinstance(batch['inputs'][0], list | tuple)  # TTA: a batch for each view.
        samples = batch['data_samples'][0] if is_augmented else batch['data_samples']
        if not self.rules.input.views:
            return [ExtraBoxes()] * len(samples)
        viewer = replace(self, step=self._augmented_step) if is_augmented else self
        found = []
        for sample in samples:
            height, width = sample.ori_shape[:2]
            raster = open_raster(sample.img_path, self.rules.input, (width, height))
            found.append(look_in_extra_views(raster, viewer._look, self.rules))
        return found

    def of_large_image(self, image: LargeImage) -> ExtraBoxes:
        """In the pixels of the region that is scored."""
        if not self.rules.input.views:
            return ExtraBoxes()
        return look_in_extra_views(image.raster(image.info['region']), self._look, self.rules)

    def _augmented_step(self, batch: dict[str, Any]) -> list[Any]:
        return self.step({key: [value] for key, value in batch.items()})

    def _look(self, parts: Iterable[ZoomedPart]) -> Iterator[Sight]:
        for part in parts:
            pixels, no_data = part.read()
            padded = resize(pixels, rule_for(part, self.rules.input.resize))
            shape = padded.shape[:2]
            metainfo = dict(img_shape=shape, ori_shape=shape, scale_factor=(1.0, 1.0))
            sample = DetDataSample(metainfo=dict(metainfo, flip=False, flip_direction=None))
            planes = torch.from_numpy(padded.transpose(2, 0, 1)[::-1].copy())  # BGR, as loaded.
            (output,) = self.step(dict(inputs=[planes], data_samples=[sample]))
            found = replace(boxes_of(output.pred_instances), capped=output.get('capped', False))
            yield Sight(found, no_data, None if padded.shape == pixels.shape else part.size)
