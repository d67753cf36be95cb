"""Whether a run that was given no size trains by tiles, so that small objects don't vanish."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from mmengine import Config

from retina_plugin.config.input import input_of, settle_for_training
from retina_plugin.config.lookup import dicts_in, type_name
from retina_plugin.config.overrides import names_in
from retina_plugin.data.labels.splits import DataSet
from retina_plugin.data.samples.measures import SHRUNK, objects_in
from retina_plugin.data.samples.windows import images_to_split
from retina_plugin.errors import UserError
from retina_plugin.runtime.images.input import Input
from retina_plugin.runtime.images.resizing import ResizeRule

SMALL = 16  # Pixels. An object that is resized to less is hard to find.
ORDINARY = 640  # Pixels, as in COCO. A config that shrinks such an image means to.
_LEAST_TILE = 256
_ROOMY_TILE = 1024
_OUTSIZED = 8  # Objects of this many times the typical size get a coarser view, not a larger tile.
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
    is_open = not is_size_given(own, overrides or {})
    if is_open and earlier and earlier.tile and _can_tile(cfg, asked, earlier.tile):
        return Choice(earlier.tile)
    splits = [data_set.splits[name] for data_set, name in data if name in data_set.splits]
    objects = objects_in(splits, own)
    if not len(objects):
        return Choice()
    sides = np.sqrt(objects.sizes.prod(axis=1))
    tile = _tile_for(cfg, own.resize, sides)
    resized = np.median(sides * objects.factors)
    why = None
    if own.resize and resized < SMALL and np.median(objects.factors) <= SHRUNK:
        why = (
            f'The typical object is {np.median(sides):.0f} px across, and resizing to '
            f'{own.resize.describe()} leaves {resized:.1f} px.'
        )
    advice = Choice(said=why and f'{why} Train with --tile {tile} to keep the resolution.')
    is_large = np.median(objects.extents) > ORDINARY
    if not is_open or earlier or not cfg.get('auto_tile', True) or not is_large:
        return advice
    if not why and any(name == 'train' and images_to_split(data_set) for data_set, name in data):
        why = 'One image holds all the labels, and a part of it is needed for validation.'
    if not (why and _can_tile(cfg, asked, tile)):
        return advice
    ways = '--tile sets another size, and --image-size resizes whole images.'
    return Choice(tile, f'{why} So training uses tiles of {tile} px. {ways}')


def is_size_given(own: Input, overrides: Mapping[str, Any]) -> bool:
    """Whether `--image-size` or the `--cfg-options` say how large images are to be."""
    return bool(own.size or names_in(overrides) & _SIZE_KEYS)


def random_views(cfg: Config) -> list[dict]:
    """The `RandomView` steps of the training pipelines. Those of the main view come first."""
    return [step for step in dicts_in(cfg.train_dataloader) if type_name(step) == 'RandomView']


def usual_side(cfg: Config, rule: ResizeRule | None) -> int:
    """The size that the config trains at, so that a step on such tiles costs what it did."""
    shorter = min(rule.scale) if rule and rule.scale else ORDINARY
    side = next((view['crop_size'] for view in random_views(cfg)), shorter)
    return whole_cells(max(side, _LEAST_TILE))


def whole_cells(pixels: float) -> int:
    """Rounded up to the backbone's coarsest stride."""
    return 32 * math.ceil(pixels / 32 - 1e-6)


def _tile_for(cfg: Config, rule: ResizeRule | None, sides: np.ndarray) -> int:
    """The usual side, or more: tiles overlap by a quarter, which should hold most objects whole."""
    ordinary = sides[sides <= _OUTSIZED * np.median(sides)]
    wanted = min(4 * np.percentile(ordinary, 90), _ROOMY_TILE)
    return max(usual_side(cfg, rule), whole_cells(wanted))


def _can_tile(cfg: Config, asked: Input, tile: int) -> bool:
    try:
        settle_for_training(copy.deepcopy(cfg), asked.changed(tile=tile))
    except UserError:
        return False
    return True
