"""Images or tiles on their way to a network, and its boxes on the way back."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from retina_plugin.runtime.boxes import Boxes, Thresholds
from retina_plugin.runtime.cap import most_candidates
from retina_plugin.runtime.decoding import Decoding
from retina_plugin.runtime.extra_views import ZoomedPart, rule_for
from retina_plugin.runtime.images.raster import Raster
from retina_plugin.runtime.images.resizing import ResizeRule, resize
from retina_plugin.runtime.network import Network
from retina_plugin.runtime.path import Sight


class View:
    """What the network is given for an image.

    Attributes:
        pixels: (H, W, 3) RGB, resized and padded.
        to_image: (4,) what the network's boxes are multiplied by.
        no_data, unpadded: As in `Sight`.
    """

    def __init__(self, image: Raster | ZoomedPart, rule: ResizeRule | None) -> None:
        rule = rule_for(image, rule)
        if rule and isinstance(image, Raster):
            pixels, self.no_data = image.strided()
        else:
            pixels, self.no_data = image.read()
        # A copy either way: a camera may reuse its buffer before the batch is full.
        self.pixels = resize(pixels, rule) if rule else pixels.copy()
        factors = rule.factors(*image.size) if rule else (1, 1)
        self.to_image = np.reciprocal(factors * 2, dtype=float).astype(np.float32)
        padded = rule and rule.input_size(*image.size) != rule.size(*image.size)
        self.unpadded = image.size if padded else None


@dataclass(frozen=True, eq=False)
class Viewer:
    """A model.pth or an ONNX file as the callback of `detect`.

    Attributes:
        confident: A view that ran out of boxes while they scored this much is `capped`.
    """

    network: Network
    decoding: Decoding
    rule: ResizeRule | None = None
    batch_size: int = 1
    confident: Thresholds = math.inf

    def __call__(self, images: Iterable[Raster | ZoomedPart | View]) -> Iterator[Sight]:
        views = map(self._view, images)
        while batch := list(itertools.islice(views, self.batch_size)):
            # Padding an image to its neighbour's size would change the scores near its edges.
            by_size = defaultdict(list)
            for view in batch:
                if view.no_data is None or not view.no_data.all():
                    by_size[view.pixels.shape].append(view)
            found: dict[View, Boxes] = {}
            for some in by_size.values():
                found.update(zip(some, self.network([v.pixels for v in some], self.decoding)))
            yield from (self._sight(view, found.get(view, Boxes.none())) for view in batch)

    def _view(self, image: Raster | ZoomedPart | View) -> View:
        return image if isinstance(image, View) else View(image, self.rule)

    def _sight(self, view: View, found: Boxes) -> Sight:
        settings = self.network.settings
        decoding = self.decoding
        found = replace(found, boxes=found.boxes * view.to_image)
        if settings.has_nms:
            cap = max(settings.decoding.max_detections, decoding.max_detections)
            starved = False
            stopped = found.capped or len(found) >= cap
        else:
            most = most_candidates(decoding.nms, decoding.per_level)
            starved = found.reach(self.confident).sum() >= most
            found = found.longer_than(decoding.min_size)
            if len(found):
                found = self.network.suppress(found, decoding)
            stopped = len(found) > decoding.max_detections
        capped = starved or (stopped and found.scores.min(initial=1) >= np.min(self.confident))
        return Sight(replace(found, capped=bool(capped)), view.no_data, view.unpadded)
