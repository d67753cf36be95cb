"""A trained model as a function from images to detections."""

import functools
import math
import os
import warnings
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import fields, replace
from numbers import Real
from typing import Any, NamedTuple, overload

import numpy as np

from retina_plugin.errors import UserError
from retina_plugin.files import StrPath
from retina_plugin.runtime.ahead import prepared, read_ahead
from retina_plugin.runtime.boxes import Boxes
from retina_plugin.runtime.images.raster import Raster
from retina_plugin.runtime.network import Network
from retina_plugin.runtime.onnx_network import OnnxNetwork
from retina_plugin.runtime.path import Bar, Look, detect
from retina_plugin.runtime.predictor import Choices, Predictor
from retina_plugin.runtime.tiles import tile_windows
from retina_plugin.runtime.view import View
from retina_plugin.toolkit.predict.detections import UNSURE, Detections
from retina_plugin.toolkit.predict.options import Detecting
from retina_plugin.toolkit.predict.pixels import ImageLike, open_image
from retina_plugin.toolkit.video.live import is_camera, live_frames
from retina_plugin.toolkit.video.tracking.camera import Scene
from retina_plugin.toolkit.video.tracking.tracker import Moment, follow, library


class _Opened(NamedTuple):
    """An image of a stream: what the network is given, and what its result needs afterwards."""

    view: Raster | View | None
    source: ImageLike | None
    scene: Scene | None
    time: float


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
            result if result.source else replace(result, source=image)
            for result, image in zip(self.stream(given), given)
        ]
        if any(result.capped for result in found):
            warnings.warn(
                f'The cap of {self.max_detections} detections may have cut off confident ones. '
                f'{self.cap_advice}',
                stacklevel=2,
            )
        return found if isinstance(images, list | tuple) else found[0]

    def stream(
        self, images: Iterable[ImageLike] | int | str, *, track: bool = False, fps: float = 30
    ) -> Iterator[Detections]:
        """Each image's detections in turn, holding about two batches. See their `capped`.

        A result remembers its image's path, but keeps no pixels unless they are a camera's.

        Args:
            images: Any iterable. Those of a list are decoded while the network runs. Or a camera's
                number or a stream's address: each result is then of its newest frame.
            track: The images are one video's frames. Give each result `track_ids`, for which it
                waits until the next frame has been looked at.
            fps: For tracking, how many of these images make a second. A camera's are timed.
        """
        if track:
            self.require_tracking()
            if not (isinstance(fps, Real) and 0 < fps < math.inf):
                raise UserError(f'fps must be a number above 0, not {fps!r}.')
        if isinstance(images, int | str) and is_camera(images):
            return self._streamed(self._opened_frames(images, track), track, singly=True)
        if isinstance(images, int | str | os.PathLike):
            raise UserError(
                "stream() takes a list or other iterable of images, a camera's number or a "
                "stream's address. For a folder or a video, use save_predictions()."
            )
        return self._streamed(self._opened_images(images, track, fps), track, singly=False)

    def results(
        self,
        views: Iterable[Any],
        *,
        singly: bool = False,
        look: Look | None = None,
        bar: Bar | None = None,
    ) -> Iterator[Detections]:
        """The detections for each of what `prepared` gave.

        Args:
            singly: Don't wait for a batch to fill.
            look, bar: As for `detect`. By default, `viewer` looks.
        """
        runs = ([view] for view in views) if singly else [views]
        for run in runs:
            for kept, found in detect(run, look or self.viewer, self.rules, bar):
                yield self._result(kept, found)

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

    def _opened_images(
        self, images: Iterable[ImageLike], track: bool, fps: float
    ) -> Generator[_Opened, None, None]:
        def opened(numbered: tuple[int, ImageLike]) -> _Opened:
            number, image = numbered
            path = None
            if isinstance(image, str | os.PathLike):
                path = os.path.abspath(os.path.expanduser(image))
            raster = self.open(image)
            scene = Scene(raster) if track else None
            return _Opened(prepared(self, raster), path, scene, number / fps if track else 0)

        # Any other iterable may reuse its buffer, or wait for ever, or need the caller's thread.
        if isinstance(images, Sequence) and len(images) > 1:
            yield from read_ahead(self, opened, enumerate(images))
        else:
            yield from map(opened, enumerate(images))

    def _opened_frames(self, camera: int | str, track: bool) -> Generator[_Opened, None, None]:
        with closing(live_frames(camera)) as frames:
            for frame, pixels in frames:
                raster = self.open(pixels)
                yield _Opened(raster, pixels, Scene(raster) if track else None, frame.time or 0)

    def _streamed(
        self, images: Generator[_Opened, None, None], track: bool, singly: bool
    ) -> Iterator[Detections]:
        waiting: deque[_Opened] = deque()

        def take_view(image: _Opened) -> Raster | View | None:
            waiting.append(image._replace(view=None))
            return image.view

        def with_source(found: Detections) -> tuple[Detections, _Opened]:
            image = waiting.popleft()
            return replace(found, source=image.source), image

        with closing(images):
            pairs = map(with_source, self.results(map(take_view, images), singly=singly))
            if not track:
                yield from (found for found, _ in pairs)
                return
            frames = ((Moment(found, image.scene, image.time), None) for found, image in pairs)  # type: ignore[arg-type]
            yield from (found for found, _, _ in follow(frames))

    def _result(self, kept: Boxes, found: Boxes) -> Detections:
        sure = self.by_label(self.sure)
        lenient = replace(self.rules, thresholds=sure * UNSURE)
        near = lenient.kept(found, preferred=found.reach(self.rules.thresholds))
        unsure = self._named(near.select(~near.reach(sure)))
        return replace(self._named(kept), unsure=unsure, reader=self.open)

    def _named(self, found: Boxes) -> Detections:
        return Detections(
            found.boxes, found.scores, found.labels, self.classes, capped=found.capped
        )


def _open_network(asked: Detecting) -> Network:
    if not asked.is_onnx:
        # PyTorch and MMDetection take seconds to import.
        from retina_plugin.toolkit.predict.torch_network import TorchNetwork

        return TorchNetwork(asked.checkpoint, asked.config, asked.device)
    if asked.config is not None:
        raise UserError(f'{asked.checkpoint} holds all it needs. Leave the config out.')
    return OnnxNetwork(asked.checkpoint, asked.device)
