"""A network and a user's options, as the rules by which images become detections."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from retina_plugin.errors import UserError
from retina_plugin.runtime.boxes import Boxes
from retina_plugin.runtime.cap import MAX_DETECTIONS, default_cap
from retina_plugin.runtime.decoding import Decoding
from retina_plugin.runtime.images.raster import Raster
from retina_plugin.runtime.merging import same_object
from retina_plugin.runtime.network import Network
from retina_plugin.runtime.path import Bar, Rules, detect
from retina_plugin.runtime.settings import Settings
from retina_plugin.runtime.view import View, Viewer

Threshold = float | Literal['all'] | None


@dataclass(frozen=True)
class Choices:
    """What a user may ask for in place of the model's own settings: `retina predict`'s flags."""

    threshold: Threshold = None
    class_thresholds: Mapping[str, float] = field(default_factory=dict)
    max_detections: int | None = None
    nms_iou: float | None = None
    multi_label: bool = False
    class_agnostic: bool = False
    soft_nms: bool = False
    tile: int | None = None
    overlap: int | None = None
    bands: tuple[int, ...] | None = None
    batch_size: int = 1


class Predictor:
    """Finds objects in opened images.

    Attributes:
        thresholds: The lowest score that is kept, by class.
        sure: The lowest score that counts as an object, by class. It differs only under 'all'.
        input: The tile, bands, scaling and resize rule in use.
        max_detections: The cap for an image, or for each tile.
        cap_advice: What to do if the cap cuts off objects.
        nms: The NMS in use, as in a `test_cfg`.
        multi_label: An object may have a box for each class.
        rules: How images are cut, and which boxes are kept.
        viewer: Resizes images or tiles, and runs the network on them.

    Raises:
        UserError: The model can't follow a choice.
    """

    def __init__(self, network: Network, asked: Choices) -> None:
        settings = network.settings
        own = settings.decoding
        everything = asked.threshold == 'all'
        self.classes = settings.classes
        self.input = settings.input.changed(tile=asked.tile, bands=asked.bands)
        self.multi_label = asked.multi_label or everything

        self.thresholds = _thresholds(settings, asked.threshold, asked.class_thresholds)
        self.sure = self.thresholds
        if everything:
            self.sure = _thresholds(settings, None, asked.class_thresholds)
        thresholds = self.by_label(self.thresholds)
        confident = np.maximum(thresholds, self.by_label(settings.default_thresholds()))

        usual_cap = default_cap(own.max_detections) if network.can_grow else own.max_detections
        cap = asked.max_detections or usual_cap
        self.max_detections = cap
        self.cap_advice = _cap_advice(network, cap)

        tile = self.input.tile
        view_cap = cap if tile else max(cap, own.max_detections)
        decoding = _decoding(network, asked, cap, float(thresholds.min()))
        decoding = replace(decoding, max_detections=view_cap)
        self.nms = decoding.nms
        as_scored = everything and not asked.class_agnostic
        self.rules = Rules(
            tile=tile,
            overlap=_checked_overlap(tile, asked.overlap),
            view_cap=view_cap,
            thresholds=thresholds,
            same_object=1.0 if as_scored else same_object(self.nms, self.multi_label),
            cap=None if tile else cap,
            confident=confident,
            input=self.input,
        )
        if np.ptp(thresholds) and not decoding.soft:
            # Classes then compete after the thresholds, so a box that isn't shown hides no other.
            decoding = replace(decoding, class_agnostic=own.class_agnostic)
        self.viewer = Viewer(network, decoding, self.input.resize, asked.batch_size, confident)

    def by_label(self, scores: Mapping[str, float]) -> np.ndarray:
        """(C,) from a score for each class's name."""
        return np.array([scores[name] for name in self.classes])

    def detect(
        self, images: Iterable[Raster | View], bar: Bar | None = None
    ) -> Iterator[tuple[Boxes, Boxes]]:
        """For each image in turn, the boxes that are kept and all that were found, best first."""
        return detect(images, self.viewer, self.rules, bar)


def _thresholds(
    settings: Settings, common: Threshold, by_class: Mapping[str, float]
) -> dict[str, float]:
    chosen = settings.default_thresholds()
    if common is not None:
        chosen = dict.fromkeys(chosen, 0.0 if common == 'all' else float(common))
    for name, value in by_class.items():
        if name not in chosen:
            raise UserError(f'The model has no class {name!r}. It has {settings.classes}.')
        chosen[name] = float(value)
    return chosen


def _decoding(network: Network, asked: Choices, cap: int, lowest_threshold: float) -> Decoding:
    own = network.settings.decoding
    decoding = own.changed(asked.class_agnostic, cap, asked.nms_iou)
    if asked.threshold != 'all':
        decoding = replace(decoding, min_score=min(own.min_score, lowest_threshold))
    if asked.soft_nms:
        decoding = replace(decoding, soft=own.soft or 'linear')
    if not network.is_exported:
        return decoding
    if network.settings.has_nms:
        _refuse_other_nms(decoding, own)
    return replace(decoding, per_level=own.per_level)


def _refuse_other_nms(wanted: Decoding, fixed: Decoding) -> None:
    """Refuse the options that an exported graph has already settled."""
    most = fixed.max_detections
    differences = {
        f'a threshold under {fixed.min_score}': wanted.min_score < fixed.min_score,
        f'more than {most} detections': wanted.max_detections > most,
        f'an IoU other than {fixed.iou}': wanted.iou != fixed.iou,
        'class-agnostic NMS': wanted.class_agnostic != fixed.class_agnostic,
        'soft-NMS': wanted.soft != fixed.soft,
    }
    for option, differs in differences.items():
        if differs:
            raise UserError(
                f"This ONNX file has its NMS inside, so it can't give {option}. Use the model.pth, "
                'or export it again with --no-nms.'
            )


def _cap_advice(network: Network, cap: int) -> str:
    if cap >= MAX_DETECTIONS:
        return 'Use smaller tiles, with --tile.'
    if network.is_exported and cap >= network.settings.decoding.max_detections:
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
