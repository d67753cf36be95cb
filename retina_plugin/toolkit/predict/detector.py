"""A trained model as a function from images to detections."""

import functools
import math
import os
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, overload

import numpy as np

from retina_plugin.errors import UserError
from retina_plugin.files import StrPath
from retina_plugin.progress import progress
from retina_plugin.runtime.boxes import Boxes
from retina_plugin.runtime.cap import MAX_DETECTIONS, default_cap
from retina_plugin.runtime.decoding import Decoding
from retina_plugin.runtime.images.raster import Raster
from retina_plugin.runtime.merging import same_object
from retina_plugin.runtime.path import DEFAULT_THRESHOLD, Rules, detect
from retina_plugin.runtime.tiles import tile_windows
from retina_plugin.toolkit.predict.detections import Detections
from retina_plugin.toolkit.predict.onnx_network import OnnxNetwork
from retina_plugin.toolkit.predict.options import Detecting, Threshold
from retina_plugin.toolkit.predict.pixels import ImageLike, open_image
from retina_plugin.toolkit.predict.settings import Settings
from retina_plugin.toolkit.predict.torch_network import TorchNetwork
from retina_plugin.toolkit.predict.view import View, Viewer
from retina_plugin.toolkit.video.tracking.camera import Scene
from retina_plugin.toolkit.video.tracking.tracker import Moment, follow, library

UNSURE = 0.5  # A box is unsure from this share of its class's threshold up to the threshold.


class Detector:
    """Finds objects in images: `Detector('model.pth')('street.jpg')`.

    An image is a path, a PIL image or an (H, W, 3) uint8 array in **RGB** order. OpenCV and mmcv
    read BGR, so pass `cv2.imread(path)[..., ::-1]`.

    {args}

    Attributes:
        thresholds: The lowest score that is kept, by class.
        sure: The lowest score that counts as an object, by class. It differs only under 'all'.
        input: The tile, bands, scaling and resize rule in use.
        max_detections: The cap for an image, or for each tile.
        cap_advice: What to do if the cap cuts off objects.
        nms: The NMS in use, as in a `test_cfg`.
        rules: How images are cut, and which boxes are kept.
        open: Gives an image as the model is to see it: a `Raster`, whose slices are RGB arrays.

    Raises:
        UserError: The model can't be opened, or can't follow an option.
    """

    __doc__ = __doc__ and __doc__.replace('{args}', Detecting.described().replace('\n', '\n    '))
    __signature__ = Detecting.signature()

    def __init__(self, checkpoint: StrPath, **keywords: Any) -> None:
        asked = Detecting.of_call(checkpoint, **keywords)
        network = _open(asked.checkpoint, asked.config, asked.device)
        settings, everything = network.settings, asked.threshold == 'all'
        self.classes = settings.classes
        self.input = settings.input.changed(tile=asked.tile, bands=asked.bands)
        self.open = functools.partial(open_image, reading=self.input)
        self.thresholds = _thresholds(settings, asked.threshold, asked.class_thresholds)
        common = None if everything else asked.threshold
        self.sure = _thresholds(settings, common, asked.class_thresholds)
        keep, self._sure, usual = (
            np.array([each[name] for name in self.classes])
            for each in (self.thresholds, self.sure, _thresholds(settings, None, {}))
        )
        tile, own = self.input.tile, settings.decoding
        limit = default_cap(own.max_detections) if network.can_grow else own.max_detections
        self.max_detections = limit = asked.max_detections or limit
        decoding = own.changed(asked.class_agnostic, limit, asked.nms_iou)
        if not everything:
            decoding = replace(decoding, min_score=min(own.min_score, float(keep.min())))
        if asked.soft_nms:
            decoding = replace(decoding, soft=own.soft or 'linear')
        if isinstance(network, OnnxNetwork):
            decoding = _within_file(decoding, settings)
        self.cap_advice = _cap_advice(network, limit)
        view_cap = limit if tile else max(limit, own.max_detections)
        decoding = replace(decoding, max_detections=view_cap)
        self.nms = decoding.nms
        confident = np.maximum(keep, usual)
        as_scored = everything and not asked.class_agnostic
        self._multi_label = asked.multi_label or everything
        same = same_object(self.nms, self._multi_label)
        self.rules = Rules(
            tile=tile,
            overlap=_checked_overlap(tile, asked.overlap),
            view_cap=view_cap,
            thresholds=keep,
            same_object=1.0 if as_scored else same,
            cap=None if tile else limit,
            confident=confident,
        )
        if np.ptp(keep) and not decoding.soft:
            # Classes then compete after the thresholds, so a box that isn't shown hides no other.
            decoding = replace(decoding, class_agnostic=own.class_agnostic)
        self._viewer = Viewer(network, decoding, self.input.resize, asked.batch_size, confident)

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
        results = detect(map(opened, images), self._viewer, self.rules, bar)
        plain = (self._result(kept, found, paths.popleft()) for kept, found in results)
        if not track:
            return plain
        frames = ((Moment(each, scenes.popleft(), at / fps), None) for at, each in enumerate(plain))
        return (found for found, _, _ in follow(frames))

    def require_tracking(self) -> None:
        """Raise UserError if objects can't be tracked, with these options or this installation."""
        if self._multi_label:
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
        return (View(raster.within(window), self._viewer.rule).pixels for window in windows)

    def _result(self, kept: Boxes, found: Boxes, path: str | None) -> Detections:
        lenient = replace(self.rules, thresholds=self._sure * UNSURE)
        near = lenient.kept(found, preferred=found.reach(self.rules.thresholds))
        result, unsure = (
            Detections(each.boxes, each.scores, each.labels, self.classes, capped=each.capped)
            for each in (kept, near.select(~near.reach(self._sure)))
        )
        return replace(result, unsure=unsure, source=path, reader=self.open)


def _open(checkpoint: str, config: str | None, device: str | None) -> TorchNetwork | OnnxNetwork:
    if Path(checkpoint).suffix.lower() != '.onnx':
        return TorchNetwork(checkpoint, config, device)
    if config is not None:
        raise UserError(f'{checkpoint} holds all it needs. Leave the config out.')
    return OnnxNetwork(checkpoint, device)


def _cap_advice(network: TorchNetwork | OnnxNetwork, limit: int) -> str:
    if limit >= MAX_DETECTIONS:
        return 'Use smaller tiles, with --tile.'
    if isinstance(network, OnnxNetwork) and limit >= network.settings.decoding.max_detections:
        return 'Export the model.pth again with a higher --max-detections, or use smaller tiles.'
    return 'Raise --max-detections, or use smaller tiles.'


def _checked_overlap(tile: int | None, overlap: int | None) -> int | None:
    if overlap is None:
        return None
    if tile is None:
        raise UserError('An overlap needs a tile size too.')
    if not tile / 10 <= overlap <= tile * 3 / 4:
        raise UserError(
            f'The overlap must be from a tenth to three quarters of the tile, in pixels. {overlap} '
            f'is not, for a tile of {tile}.'
        )
    return overlap


def _thresholds(
    settings: Settings, common: Threshold, by_class: Mapping[str, float]
) -> dict[str, float]:
    stored, floor = settings.thresholds, settings.decoding.min_score
    chosen = {name: max(stored.get(name, DEFAULT_THRESHOLD), floor) for name in settings.classes}
    given = {} if common is None else dict.fromkeys(chosen, 0 if common == 'all' else common)
    for name, value in {**given, **by_class}.items():
        if name not in chosen:
            raise UserError(f'The model has no class {name!r}. It has {settings.classes}.')
        chosen[name] = float(value)
    return chosen


def _within_file(wanted: Decoding, settings: Settings) -> Decoding:
    """Refuse the options that an exported graph has already settled."""
    fixed = settings.decoding
    for option, differs in (
        (f'a threshold under {fixed.min_score}', wanted.min_score < fixed.min_score),
        (
            f'more than {fixed.max_detections} detections',
            wanted.max_detections > fixed.max_detections,
        ),
        (f'an IoU other than {fixed.iou}', wanted.iou != fixed.iou),
        ('class-agnostic NMS', wanted.class_agnostic != fixed.class_agnostic),
        ('soft-NMS', wanted.soft != fixed.soft),
    ):
        if differs and settings.has_nms:
            raise UserError(
                f"This ONNX file has its NMS inside, so it can't give {option}. Use the model.pth, "
                'or export it again with --no-nms.'
            )
    return replace(wanted, per_level=fixed.per_level)
