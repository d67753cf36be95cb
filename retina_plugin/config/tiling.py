"""Whether a run that was given no size trains by tiles, so that small objects don't vanish."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from mmengine import Config

from retina_plugin.config.input import input_of, settle_for_training
from retina_plugin.config.lookup import dicts_in, type_name
from retina_plugin.config.overrides import names_in
from retina_plugin.data.labels.records import Split
from retina_plugin.data.labels.splits import DataSet
from retina_plugin.data.samples.measures import object_sizes
from retina_plugin.data.samples.windows import images_to_split
from retina_plugin.errors import UserError
from retina_plugin.runtime.images.input import Input
from retina_plugin.runtime.images.resizing import ResizeRule

_SMALL = 16  # Pixels. An object that is resized to less is hard to find.
_SHRUNK = 2 / 3  # Tiles gain little over a resize that keeps more of an image's side than this.
_ORDINARY = 640  # Pixels, as in COCO. A config that shrinks such an image means to.
_LEAST, _ROOMY = 256, 1024  # Pixels. Larger objects are joined from several tiles.
_SIZE_KEYS = {'scale', 'scales', 'img_scale', 'crop_size'}


class Choice(NamedTuple):
    """The tile for a run, if it gets one unasked, and what to tell the user about its size."""

    tile: int | None = None
    said: str | None = None


def choose_tile(
    cfg: Config,
    asked: Input,
    data: Sequence[tuple[DataSet, str]],
    earlier: Input | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Choice:
    """Tiles, if most objects would be too small to learn, or one large image has every label.

    Where a size is settled already, or the config can't be tiled, it only advises.

    Args:
        data: The data sets that are trained on, each with its split's name.
        earlier: The input of the run that is resumed or fine-tuned, which stays.
        overrides: The `--cfg-options`, which may set a size.
    """
    own = input_of(cfg).changed(**asked.given())
    if own.tile:
        return Choice()
    is_open = not own.size and not names_in(overrides or {}) & _SIZE_KEYS
    if is_open and earlier and earlier.tile and _can_tile(cfg, asked, earlier.tile):
        return Choice(earlier.tile)
    splits = [one.splits[name] for one, name in data if name in one.splits]
    sides, factors, extents = _objects_in(splits, own.resize or ResizeRule())
    if not len(sides):
        return Choice()
    tile, why = _tile_for(cfg, own.resize, sides), None
    if own.resize and np.median(sides * factors) < _SMALL and np.median(factors) <= _SHRUNK:
        why = (
            f'The typical object is {np.median(sides):.0f} px across, and resizing to '
            f'{own.resize.describe()} leaves {np.median(sides * factors):.1f} px.'
        )
    advice = Choice(said=why and f'{why} Train with --tile {tile} to keep the resolution.')
    if not is_open or earlier or not cfg.get('auto_tile', True) or np.median(extents) <= _ORDINARY:
        return advice
    if not why and any(name == 'train' and images_to_split(one) for one, name in data):
        why = 'One image holds all the labels, and a part of it is needed for validation.'
    if not (why and _can_tile(cfg, asked, tile)):
        return advice
    ways = '--tile sets another size, and --image-size resizes whole images.'
    return Choice(tile, f'{why} So training uses tiles of {tile} px. {ways}')


def _objects_in(splits: Sequence[Split], rule: ResizeRule) -> np.ndarray:
    """(3, N) each object's size, what `rule` multiplies that by, and its image's longer side."""
    columns = [np.empty((3, 0))]
    for split in (one for one in splits if one.has_objects.any()):
        sizes, factors, objects = object_sizes(split, rule)
        extents = split.images.size[split.boxes.image[objects]].max(axis=1)
        columns.append(np.stack([np.sqrt(sizes.prod(axis=1)), factors, extents]))
    return np.concatenate(columns, axis=1)


def _tile_for(cfg: Config, rule: ResizeRule | None, sides: np.ndarray) -> int:
    """The size that the config trains at, so that a step costs what it did, or one with more room.

    Tiles overlap by a quarter, which should hold most objects whole.
    """
    views = (one for one in dicts_in(cfg.train_dataloader) if type_name(one) == 'RandomView')
    shorter = min(rule.scale) if rule and rule.scale else _ORDINARY
    usual = next((view['crop_size'] for view in views), shorter)
    wanted = max(usual, _LEAST, min(4 * np.percentile(sides, 90), _ROOMY))
    return int(-(-wanted // 32) * 32)


def _can_tile(cfg: Config, asked: Input, tile: int) -> bool:
    try:
        settle_for_training(copy.deepcopy(cfg), asked.changed(tile=tile))
    except UserError:
        return False
    return True
