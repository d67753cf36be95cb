"""The largest image that a training pipeline can give, whatever the data."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from mmengine import Config

from retina_plugin.config.lookup import datasets_of, dicts_in, type_name

_RESIZES = ('Resize', 'RandomResize', 'RandomChoiceResize', 'FixScaleResize')
# The starts of the names of transforms that enlarge no image.
_NO_LARGER = (
    *('Load', 'Pack', 'Filter', 'RandomFlip', 'RandomTranspose', 'RandomErasing', 'RandomShift'),
    *('PhotoMetricDistortion', 'YOLOXHSVRandomAug', 'MinIoURandomCrop', 'CutOut'),
)


class Sides(NamedTuple):
    """In pixels. Infinite where the data alone decides."""

    short: float
    long: float


_ANY = Sides(math.inf, math.inf)


def largest_shape(cfg: Config) -> tuple[int, int] | None:
    """A height and width that hold any training batch, or None if the config does not show them."""
    loader = cfg.train_dataloader
    parts = list(dicts_in(loader.dataset))
    if any({'dataset', 'pipeline'} <= part.keys() for part in parts):  # Such as mosaics.
        return None
    tiles = [part['tile'] for part in parts if type_name(part) == 'TiledDataset']
    start = Sides(max(tiles), max(tiles)) if tiles else _ANY
    ends = [_after(dataset['pipeline'], start) for dataset in datasets_of(cfg, 'train')]
    short = max(sides.short for sides in ends)
    long = max(sides.long for sides in ends)
    if math.isinf(long):
        return None
    # A batch that has both an upright image and a wide one is padded to a square.
    is_grouped = type_name(loader.get('batch_sampler') or {}) == 'AspectRatioBatchSampler'
    is_turned = any(type_name(part) == 'RandomTranspose' for part in parts)
    height = short if is_grouped and not is_turned else long
    return math.ceil(height), math.ceil(long)


def _after(pipeline: list[Any], sides: Sides) -> Sides:
    for step in pipeline:
        sides = _after_step(step, sides)
    return sides


def _after_step(step: Mapping[str, Any], sides: Sides) -> Sides:
    kind = type_name(step)
    if kind.startswith(_NO_LARGER):
        return sides
    if kind in _RESIZES and (step.get('scale') or step.get('scales')):
        scale = _bound_of(step.get('scale') or step['scales'])
        zoom = max(step.get('ratio_range') or [1])
        return Sides(scale.short * zoom, scale.long * zoom)
    if kind == 'RandomCrop':
        if not step.get('crop_type', 'absolute').startswith('absolute'):
            return sides
        crop = max(step['crop_size'])
        return Sides(min(sides.short, crop), min(sides.long, crop))
    if kind == 'Pad':
        size = _bound_of(step.get('size') or 0)
        short = sides.long if step.get('pad_to_square') else sides.short
        return Sides(max(short, size.short), max(sides.long, size.long))
    if kind == 'RandomChoice':
        ends = [_after(choice, sides) for choice in step['transforms']]
        return Sides(max(end.short for end in ends), max(end.long for end in ends))
    return _ANY


def _bound_of(sizes: Any) -> Sides:
    """Of one side, a pair of sides, or a list of pairs."""
    pairs = np.atleast_2d(sizes)
    return Sides(float(pairs.min(axis=1).max()), float(pairs.max()))
