"""Images or tiles on their way to a network, and its boxes on the way back."""

import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from retina_plugin.runtime.boxes import Boxes, Thresholds
from retina_plugin.runtime.cap import CHOOSE_AGAIN, COCO_CAP, SURE
from retina_plugin.runtime.decoding import Decoding
from retina_plugin.runtime.images.raster import Raster
from retina_plugin.runtime.images.resizing import ResizeRule, resize
from retina_plugin.runtime.nms import most_candidates
from retina_plugin.runtime.path import Sight
from retina_plugin.toolkit.predict.onnx_network import OnnxNetwork
from retina_plugin.toolkit.predict.settings import Settings
from retina_plugin.toolkit.predict.torch_network import TorchNetwork


class View:
    """What the network is given for an image.

    Attributes:
        pixels: (H, W, 3) RGB, resized and padded.
        to_image: (4,) what the network's boxes are multiplied by.
        no_data, unpadded: As in `Sight`.
    """

    def __init__(self, image: Raster, rule: ResizeRule | None) -> None:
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

    network: TorchNetwork | OnnxNetwork
    decoding: Decoding
    rule: ResizeRule | None = None
    batch_size: int = 1
    confident: Thresholds = math.inf

    def __call__(self, images: Iterable[Raster]) -> Iterator[Sight]:
        views = map(View, images, itertools.repeat(self.rule))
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

    def _sight(self, view: View, found: Boxes) -> Sight:
        settings, found = self.network.settings, replace(found, boxes=found.boxes * view.to_image)
        decoding = self.decoding
        if settings.has_nms:
            cap = max(settings.decoding.max_detections, decoding.max_detections)
            starved, stopped = False, found.capped or len(found) >= cap
        else:
            most = most_candidates(decoding.nms, decoding.per_level)
            starved = found.reach(self.confident).sum() >= most
            found = decoding.suppress(found)
            stopped = len(found) > decoding.max_detections
        if settings.seen is None:
            _doubt_thresholds(found, settings)
        capped = starved or (stopped and found.scores.min(initial=1) >= np.min(self.confident))
        return Sight(replace(found, capped=bool(capped)), view.no_data, view.unpadded)


def _doubt_thresholds(found: Boxes, settings: Settings) -> None:
    """An older file doesn't say whether it was validated on crowds, so say what it would cost."""
    own = np.array([settings.thresholds.get(name, 0) for name in settings.classes])
    if (sure := found.reach(SURE)).sum() > COCO_CAP and (sure & ~found.reach(own)).any():
        warnings.warn(
            f"This older model's own thresholds drop boxes of a crowd that score {SURE} or more. "
            f'They were chosen under a cap of {COCO_CAP}, and may be too high. {CHOOSE_AGAIN}',
            stacklevel=1,
        )
