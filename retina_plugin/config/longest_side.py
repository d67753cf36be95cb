"""The longest side of an image that a training pipeline can give, whatever the data."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from mmengine import Config

from retina_plugin.config.lookup import datasets_of, dicts_in, type_name

_RESIZES = ('Resize', 'RandomResize', 'RandomChoiceResize', 'FixScaleResize')
# The starts of the names of transforms that enlarge no image.
_NO_LARGER = (
    *('Load', 'Pack', 'Filter', 'RandomFlip', 'RandomTranspose', 'RandomErasing', 'RandomShift'),
    *('PhotoMetricDistortion', 'YOLOXHSVRandomAug', 'MinIoURandomCrop', 'CutOut'),
)


def longest_side(cfg: Config) -> int | None:
    """In pixels, or None if the config does not show it.

    A batch that has both an upright image and a wide one is padded to a square of that side. Even
    `AspectRatioBatchSampler` makes such a batch, from the images left over at an epoch's end.
    """
    parts = list(dicts_in(cfg.train_dataloader.dataset))
    if any({'dataset', 'pipeline'} <= part.keys() for part in parts):  # Such as mosaics.
        return None
    tiles = [part['tile'] for part in parts if type_name(part) == 'TiledDataset']
    start = max(tiles, default=math.inf)
    side = max(_after(dataset['pipeline'], start) for dataset in datasets_of(cfg, 'train'))
    return None if math.isinf(side) else math.ceil(side)


def _after(pipeline: list[Any], side: float) -> float:
    """The longest side after these steps. It is infinite where the data alone decides."""
    for step in pipeline:
        side = _after_step(step, side)
    return side


def _after_step(step: Mapping[str, Any], side: float) -> float:
    kind = type_name(step)
    if kind.startswith(_NO_LARGER):
        return side
    if kind in _RESIZES and (step.get('scale') or step.get('scales')):
        zoom = max(step.get('ratio_range') or [1])
        return zoom * float(np.max(step.get('scale') or step['scales']))
    if kind == 'RandomCrop':
        is_absolute = step.get('crop_type', 'absolute').startswith('absolute')
        return min(side, max(step['crop_size'])) if is_absolute else side
    if kind == 'Pad':
        return max(side, float(np.max(step.get('size') or 0)))
    if kind == 'RandomChoice':
        return max(_after(choice, side) for choice in step['transforms'])
    return math.inf
