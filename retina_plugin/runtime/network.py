"""What the runtime asks of a model.pth or an ONNX file."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from retina_plugin.runtime.boxes import Boxes
from retina_plugin.runtime.decoding import Decoding
from retina_plugin.runtime.settings import Settings


class Network(Protocol):
    """A model, from pixels of the size that it works on to boxes.

    Attributes:
        can_grow: It can give more boxes than the cap in its settings.
        is_exported: Its candidates, and its NMS if it has one, were settled by `retina export`.
    """

    settings: Settings
    can_grow: bool
    is_exported: bool

    def __call__(self, images: Sequence[np.ndarray], decoding: Decoding) -> list[Boxes]:
        """The boxes in each of several (H, W, 3) RGB images of one size, in its pixels.

        They are candidates for `suppress`, unless `settings.has_nms`.
        """

    def suppress(self, candidates: Boxes, decoding: Decoding) -> Boxes:
        """Run NMS. It may stop once it has over `max_detections`, which the caller then cuts."""
