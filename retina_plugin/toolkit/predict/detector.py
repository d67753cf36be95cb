"""A trained model as a function from images to detections."""

import functools
import math
import os
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from numbers import Real
from typing import Any, overload

import numpy as np

from retina_plugin.errors import UserError
from retina_plugin.files import StrPath
from retina_plugin.progress import progress
from retina_plugin.runtime.boxes import Boxes
from retina_plugin.runtime.images.raster import Raster
from retina_plugin.runtime.network import Network
from retina_plugin.runtime.onnx_network import OnnxNetwork
from retina_plugin.runtime.predictor import Choices, Predictor
from retina_plugin.runtime.tiles import tile_windows
from retina_plugin.runtime.view import View
from retina_plugin.toolkit.predict.detections import Detections
from retina_plugin.toolkit.predict.options import Detecting
from retina_plugin.toolkit.predict.pixels import ImageLike, open_image
from retina_plugin.toolkit.video.tracking.camera import Scene
from retina_plugin.toolkit.video.tracking.tracker import Moment, follow, library

UNSURE = 0.5  # A box is unsure from this share of its class's threshold up to the threshold.


class Detector(Predictor):
    """Finds objects in images: `Detector('model.pth')('street.jpg')`.

    An image is a path, a PIL image or an (H, W, 3) uint8 array in **RGB** order. OpenCV and mmcv
    read BGR, so pass `cv2.imread(path)[..., ::-1]`.

    {args}

    Attributes:
        classes: The model's classes, in label order.
        thresholds: The lowest score that is kept, by class.
        open: Gives an image as the model is to see it: a `Raster`, whose slices are RGB arrays.

    Raises:
        UserError: The model can't be opened, or can't follow an option.
    """

    __doc__ = __doc__ and __doc__.replace('{args}', Detecting.described().replace('\n', '\n    '))
    __signature__ = Detecting.signature()

    def __init__(self, checkpoint: StrPath, **keywords: Any) -> None:
        asked = Detecting.of_call(checkpoint, **keywords)
        choices = {choice.name: getattr(asked, choice.name) for choice in fields(Choices)}
        super().__init__(_open_network(asked), Choices(**choices))
        self.open = functools.partial(open_image, reading=self.input)

    @overload
    def __call__(self, images: ImageLike) -> Detections: ...

    @overload
    def __call__(self, images: list[ImageLike] | tuple[ImageLike, ...]) -> list[Detections]: ...

    def __call__(
        self, images: ImageLike | list[ImageLike] | tuple[ImageLike, ...]
    ) -> Detections | list[Detections]:
        """Detect in a path, a PIL image or an (H, W, 3) uint8 **RGB** array, or in a list of them.

        Warns if the cap on detections cut off confident ones.
        """
        given = images if isinstance(images, list | tuple) else [images]
        found = [
            each if each.source else replace(each, source=image)
            for each, image in zip(self.stream(given), given)
        ]
        if any(each.capped for each in found):
            warnings.warn(
                f'The cap of {self.max_detections} detections may have cut off confident ones. '
                f'{self.cap_advice}',
                stacklevel=2,
            )
        return found if isinstance(images, list | tuple) else found[0]

    def stream(
        self,
        images: Iterable[ImageLike],
        *,
        track: bool = False,
        fps: float = 30,
        tile_bar: bool = False,
    ) -> Iterator[Detections]:
        """Each image's detections in turn, holding no more than a batch. See their `capped`.

        A result remembers its image's path, but keeps no pixels. With `tile_bar`, an image whose
        tiles take a while shows a progress bar.

        Args:
            track: The images are one video's frames. Give each result `track_ids`, for which it
                waits until the next frame has been looked at.
            fps: For tracking, how many of these images make a second.
        """
        if track:
            self.require_tracking()
            if not (isinstance(fps, Real) and 0 < fps < math.inf):
                raise UserError(f'fps must be a number above 0, not {fps!r}.')
        scenes: deque[Scene] = deque()
        paths: deque[str | None] = deque()

        def opened(image: ImageLike) -> Raster:
            is_path = isinstance(image, str | os.PathLike)
            paths.append(os.path.abspath(os.path.expanduser(image)) if is_path else None)  # type: ignore[arg-type]
            raster = self.open(image)
            if track:
                scenes.append(Scene(raster))
            return raster

        bar = functools.partial(progress, 'Tiles') if tile_bar else None
        results = self.detect(map(opened, images), bar)
        plain = (self._result(kept, found, paths.popleft()) for kept, found in results)
        if not track:
            return plain
        frames = ((Moment(each, scenes.popleft(), at / fps), None) for at, each in enumerate(plain))
        return (found for found, _, _ in follow(frames))

    def require_tracking(self) -> None:
        """Raise UserError if objects can't be tracked, with these options or this installation."""
        if self.multi_label:
            raise UserError(
                'Tracking needs one box for each object. Leave out --multi-label and '
                '`--threshold all`.'
            )
        library()

    def network_inputs(self, image: ImageLike) -> Iterator[np.ndarray]:
        """The (H, W, 3) RGB arrays that the network is given for an image: one, or one a tile."""
        raster = self.open(image)
        windows = tile_windows(
            *raster.size, self.rules.tile or max(raster.size), self.rules.overlap
        )
        return (View(raster.within(window), self.viewer.rule).pixels for window in windows)

    def _result(self, kept: Boxes, found: Boxes, path: str | None) -> Detections:
        sure = self.by_label(self.sure)
        lenient = replace(self.rules, thresholds=sure * UNSURE)
        near = lenient.kept(found, preferred=found.reach(self.rules.thresholds))
        result, unsure = (
            Detections(each.boxes, each.scores, each.labels, self.classes, capped=each.capped)
            for each in (kept, near.select(~near.reach(sure)))
        )
        return replace(result, unsure=unsure, source=path, reader=self.open)


def _open_network(asked: Detecting) -> Network:
    if not asked.is_onnx:
        # PyTorch and MMDetection take seconds to import.
        from retina_plugin.toolkit.predict.torch_network import TorchNetwork

        return TorchNetwork(asked.checkpoint, asked.config, asked.device)
    if asked.config is not None:
        raise UserError(f'{asked.checkpoint} holds all it needs. Leave the config out.')
    return OnnxNetwork(asked.checkpoint, asked.device)
