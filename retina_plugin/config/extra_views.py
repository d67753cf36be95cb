"""Choosing extra views for the objects that a run's main view can't show, class by class."""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from mmengine import Config

from retina_plugin.config.input import follow_views, input_of
from retina_plugin.config.tiling import ORDINARY, SMALL, random_views, usual_side
from retina_plugin.data.labels.records import Split
from retina_plugin.data.samples.augment import RandomView
from retina_plugin.data.samples.measures import Objects, objects_in
from retina_plugin.data.samples.windows import ROOM, SMALLEST
from retina_plugin.errors import UserError
from retina_plugin.messages import counted
from retina_plugin.runtime.images.input import MAX_ZOOM, ExtraView, Input

_MOST_HALVINGS = 3  # From one view to the next coarser, whose least objects are then about 45 px.
_OVERLAP = 0.9  # A coarser view answers from this share of the longest side that the last shows.
_FINER_LIMIT = 1.5 * SMALLEST
# Times the file's own resolution. That adds no detail, but an object of one cell is learned slowly.
_MOST_ENLARGED = 2
_SMALL_SHARE = 0.03  # Of a class. A finer view takes several times as long, so fewer don't get one.
_SLIP = 3  # Pixels in the file. A thinner box is likelier a slip of the mouse than an object.


class Places(NamedTuple):
    """Where objects are learned.

    Attributes:
        zooms: (N,) that of the view which suits each one. The main view's is 1.
        too_small, too_large: (N,) bool, whether it is that even there.
    """

    zooms: np.ndarray
    too_small: np.ndarray
    too_large: np.ndarray


def fit_views(
    cfg: Config,
    splits: Sequence[Split],
    keep_whole: bool,
    earlier: Input | None = None,
    resumed: Input | None = None,
) -> list[str]:
    """Give the run the views that its objects need, and say why it has each.

    Args:
        keep_whole: The user chose the images' size, so they are not cut up for a finer view.
        earlier: The input of the model that is fine-tuned. Its views stay, unless others are due.
        resumed: The input of the run that is resumed, whose views stay as they are.
    """
    main = input_of(cfg)
    objects = objects_in(splits, main)
    views = main.views
    if resumed:
        views = resumed.views
    elif not views and cfg.get('auto_views', True):
        inherited = earlier.views if earlier and earlier.tile == main.tile else ()
        coarser = _coarser_views(cfg, main, objects)
        finer = [view for view in inherited if view.is_finer]
        if not keep_whole and cfg.get('auto_tile', True):
            finer = _finer_views(cfg, main, objects) or finer
        views = (*(coarser or [view for view in inherited if not view.is_finer]), *finer)
        if views and not _can_follow(cfg, views):
            views = ()
    follow_views(cfg, views)
    return [_reason(view, objects) for view in input_of(cfg).views]


def window_of(cfg: Config, main: Input) -> int | None:
    """The side of the windows that the main view is trained in. None if it has whole images."""
    return main.tile or next((view['crop_size'] for view in random_views(cfg)), None)


def longest_learned(cfg: Config, main: Input) -> float:
    """The longest object that the main view can learn, in its pixels.

    A network that is trained in windows gives no box that is much larger than one, unless the
    random zoom has shown it such an object whole.
    """
    window = window_of(cfg, main)
    if window is None:
        return math.inf
    if main.tile:  # The tile is cut before the zoom.
        return ROOM * window
    step = random_views(cfg)[0]
    settings = {key: step[key] for key in step.keys() - {'type', '_scope_'}}
    return max(ROOM * window, RandomView(**settings).longest_shown)


def places_of(cfg: Config, objects: Objects) -> Places:
    """Where a fitted config learns each object."""
    chosen = input_of(cfg)
    sizes = objects.input_sizes
    zooms = np.ones(len(sizes))
    too_large = sizes.max(axis=1) > longest_learned(cfg, chosen)
    too_small = sizes.min(axis=1) < SMALLEST
    for view in chosen.views:
        if view.is_finer:
            moved = too_small & ~too_large & view.answers_for(sizes)
            too_small[moved] = sizes[moved].min(axis=1) * view.zoom < SMALLEST / 2
        else:
            moved = too_large & view.answers_for(sizes)
            too_large[moved] = sizes[moved].max(axis=1) * view.zoom > ROOM * view.tile
        zooms[moved] = view.zoom
    return Places(zooms, too_small, too_large)


def _coarser_views(cfg: Config, main: Input, objects: Objects) -> list[ExtraView]:
    """Each shrinks the largest objects to fit a window, or as far as the next larger ones allow."""
    window = window_of(cfg, main)
    if window is None:
        return []
    lengths = objects.input_sizes.max(axis=1)
    views: list[ExtraView] = []
    zoom = 1.0
    too_large = objects.unless_stray(lengths > longest_learned(cfg, main))
    while too_large.any():
        limit = _OVERLAP * ROOM * window / zoom
        halvings = math.ceil(math.log2(lengths[too_large].max() * zoom / window))
        zoom /= 2 ** min(halvings, _MOST_HALVINGS)
        views.append(ExtraView(zoom, window, limit))
        too_large = objects.unless_stray(lengths * zoom > ROOM * window)
    return views


def _finer_views(cfg: Config, main: Input, objects: Objects) -> list[ExtraView]:
    """One that enlarges the smallest class enough, up to twice the images' own resolution."""
    shrunken = _worth_enlarging(objects)
    if not shrunken.any():
        return []
    widths = objects.input_sizes.min(axis=1)
    classes = np.unique(objects.classes[shrunken])
    narrowest = min(np.median(widths[shrunken & (objects.classes == label)]) for label in classes)
    own_resolution = 1 / np.median(objects.factors[shrunken])
    zoom = float(min(SMALL / narrowest, _MOST_ENLARGED * own_resolution, MAX_ZOOM))
    return [ExtraView(round(zoom, 3), usual_side(cfg, main.resize), _FINER_LIMIT)]


def _worth_enlarging(objects: Objects) -> np.ndarray:
    """(N,) bool: those that resizing makes too small, in the classes that have enough such."""
    too_small = objects.input_sizes.min(axis=1) < SMALLEST
    is_object = objects.sizes.min(axis=1) >= _SLIP
    is_in_large_image = objects.is_shrunken & (objects.extents > ORDINARY)
    return objects.unless_stray(too_small & is_object & is_in_large_image, _SMALL_SHARE)


def _can_follow(cfg: Config, views: Sequence[ExtraView]) -> bool:
    try:
        follow_views(copy.deepcopy(cfg), views)
    except UserError:
        return False
    return True


def _reason(view: ExtraView, objects: Objects) -> str:
    count = int(view.answers_for(objects.input_sizes).sum())
    side = 'under' if view.is_finer else 'over'
    return (
        f'For {counted(count, "object")} {side} {view.limit:.0f} px at the input size, images are '
        f'also seen at {view.zoom:.3g} times that scale. auto_views=False leaves this out.'
    )


def describe_unseen(cfg: Config, splits: Sequence[Split]) -> str | None:
    """A sentence on the objects that no view of a fitted config shows, unless they are strays."""
    objects = objects_in(splits, input_of(cfg))
    places = places_of(cfg, objects)
    lost = objects.unless_stray(places.too_large) | (_worth_enlarging(objects) & places.too_small)
    if not lost.any():
        return None
    return (
        f'Training cannot show {counted(int(lost.sum()), "object")} at a size that can be '
        'learned. `retina check`, with the same options, lists them by class.'
    )
