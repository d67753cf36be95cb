"""The one way from an image to its detections: tile, merge, join the views, threshold, cap.

What scoring is given is the result at thresholds of 0. No step before the thresholds depends on
them, so choosing among the scored boxes gives what predicting gives.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from retina_plugin.runtime.boxes import Boxes, Thresholds
from retina_plugin.runtime.extra_views import ZoomedPart, join_view, zoomed_windows
from retina_plugin.runtime.images.input import Input
from retina_plugin.runtime.images.raster import Raster, on_data
from retina_plugin.runtime.merging import best_class_only, merge
from retina_plugin.runtime.tiles import tile_windows

DEFAULT_THRESHOLD = 0.3  # MMDetection's, for a class that has no best threshold.


class Sight(NamedTuple):
    """What a network made of a view, which is a whole image or a tile.

    Attributes:
        found: After NMS, best first, in the view's pixels.
        no_data: The view's (H, W) mask, if it has one.
        unpadded: Its width and height, if the network was given it with padding.
    """

    found: Boxes
    no_data: np.ndarray | None = None
    unpadded: tuple[int, ...] | None = None


Look = Callable[[Iterable[Any]], Iterable[Sight]]  # It may read a batch of views ahead.
Bar = Callable[[Any], Iterable[Any]]  # Shows progress through an image's tiles.


class ExtraBoxes(NamedTuple):
    """What an image's extra views found.

    Attributes:
        by_view: In the image's pixels, for each of `Input.views`.
        factor: The image's `Input.main_factor`.
    """

    by_view: tuple[Boxes, ...] = ()
    factor: float = 1.0


@dataclass(frozen=True, eq=False)
class Rules:
    """How images are cut, and which boxes are kept. The defaults keep all that the network gives.

    Attributes:
        tile, overlap: As for `tile_windows`. With no tile, an image is one view.
        view_cap: How many boxes a view may give, whatever the thresholds.
        same_object: The IoU above which boxes of two classes are one object.
        cap: How many boxes an image may keep, of those that reach `thresholds`.
        confident: A cap that cuts off a box with this score marks the result as `capped`.
        input: The model's, for its extra views.
    """

    tile: int | None = None
    overlap: int | None = None
    view_cap: int | None = None
    thresholds: Thresholds = -math.inf
    same_object: float = 1.0
    cap: int | None = None
    confident: Thresholds = math.inf
    input: Input = Input()

    def keeps(self, found: Boxes, preferred: np.ndarray | bool = True) -> np.ndarray:
        """(N,) which boxes reach their threshold, and are the best class of their object.

        Args:
            preferred: (N,) bool, the boxes that beat the rest whatever their scores.
        """
        kept = found.reach(self.thresholds)
        order = np.lexsort((-found.scores, ~(kept & preferred)))
        order = order[kept[order]]
        kept[order] = best_class_only(found.select(order), self.same_object)
        return kept

    def kept(self, found: Boxes, preferred: np.ndarray | bool = True) -> Boxes:
        """Those that `keeps` marks, up to the cap."""
        return self._best(found.select(self.keeps(found, preferred)), self.cap)

    def seen(self, sight: Sight) -> Boxes:
        """A view's best boxes, less those on padding or on no data."""
        found = self._best(sight.found, self.view_cap)
        found = found.cut_to(sight.unpadded) if sight.unpadded else found
        return found.select(on_data(found.boxes, sight.no_data))

    def joined(self, found: Boxes, extra: ExtraBoxes) -> Boxes:
        """The main view's boxes and the extra views', with one for each object and class."""
        if not extra.by_view:
            return found
        for view, boxes in zip(self.input.views, extra.by_view):
            found = join_view(found, boxes, view, extra.factor)
        return found if self.tile else self._best(found, self.view_cap)

    def _best(self, found: Boxes, limit: int | None) -> Boxes:
        lost = limit is not None and bool(found.reach(self.confident)[limit:].any())
        return replace(found.select(slice(limit)), capped=found.capped or lost)


def detect(
    images: Iterable[Any], look: Look, rules: Rules, bar: Bar | None = None
) -> Iterator[tuple[Boxes, Boxes]]:
    """For each image in turn, the boxes that are kept and all that were found, best first.

    Args:
        images: Whatever `look` takes. To be tiled, each has a `size` and `within(window)`. For
            extra views each is a `Raster`, and `look` is also given `ZoomedPart`s.
    """
    waiting: deque[ExtraBoxes] = deque()

    def after_extra_views(image: Any) -> Any:
        # Now, as a camera may reuse its buffer before `look` has filled a batch.
        waiting.append(look_in_extra_views(image, look, rules))
        return image

    images = map(after_extra_views, images)
    if rules.tile:  # An image at a time, so that only one's pixels are held.
        main = map(partial(by_tiles, look=look, rules=rules, bar=bar), images)
    else:
        main = map(rules.seen, look(images))
    results = (rules.joined(found, waiting.popleft()) for found in main)
    return ((rules.kept(found), found) for found in results)


def by_tiles(image: Any, look: Look, rules: Rules, bar: Bar | None = None) -> Boxes:
    """What the main view of a tiled model finds in an image."""
    assert rules.tile
    width, height = image.size
    windows = tile_windows(width, height, rules.tile, rules.overlap)
    tiles = map(image.within, bar(windows) if bar else windows)
    return merge(list(map(rules.seen, look(tiles))), windows)


def look_in_extra_views(image: Raster, look: Look, rules: Rules) -> ExtraBoxes:
    """What `Rules.joined` adds to the main view's boxes. With no such view, nothing is read."""
    if not rules.input.views:
        return ExtraBoxes()
    factor = rules.input.main_factor(*image.size)
    by_view = []
    for view in rules.input.views:
        zoom = factor * view.zoom
        windows = zoomed_windows(image.size, zoom, view.tile)
        parts = [ZoomedPart(image.within(window), zoom) for window in windows]
        tiles = [part.unzoomed(rules.seen(sight)) for part, sight in zip(parts, look(parts))]
        by_view.append(merge(tiles, windows))
    return ExtraBoxes(tuple(by_view), factor)
