"""The options of a `Detector`, which are also flags of `retina predict`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from retina_plugin.config.options import Options
from retina_plugin.options import (
    NUMBER,
    PATH,
    Kind,
    Record,
    argument,
    as_in,
    number,
    only,
    option,
    switch,
    whole,
)


def _share(value: Any) -> float:
    return only(NUMBER.clean(value), 0 <= value <= 1)


def _by_class(value: Any) -> dict[str, float]:
    """From a dict, from pairs, or from words such as 'cat=0.7'."""
    scores = {}
    for entry in value.items() if isinstance(value, Mapping) else value:
        name, score = entry.rsplit('=', 1) if isinstance(entry, str) else entry
        scores[str(name).strip()] = _share(float(score))
    return scores


_THRESHOLD = Kind(
    "a score from 0 to 1, or 'all'",
    lambda value: value if value == 'all' else _share(value),
    dict(type=number, metavar='SCORE'),
)


@dataclass(frozen=True)
class Detecting(Record):
    """How to look, and which boxes to keep."""

    checkpoint: str = argument('A model.pth, an ONNX file, or with a config any checkpoint.', PATH)
    config: str | None = as_in(Options, 'config')
    device: str | None = as_in(Options, 'device')
    threshold: float | Literal['all'] | None = option(
        'The lowest score to keep. By default, what was chosen for each class on validation data. '
        "'all' keeps every detection that `retina test` scores.",
        _THRESHOLD,
    )
    class_thresholds: dict[str, float] = option(
        "One class's lowest score, in place of the threshold. A call takes a dict.",
        Kind('CLASS=SCORE, with a score from 0 to 1', _by_class, dict(action='append')),
        {},
        metavar='CLASS=SCORE',
        flags=['--class-threshold'],
    )
    max_detections: int | None = option(
        'The cap for an image, or for each tile. By default there is room for a crowd.', whole()
    )
    nms_iou: float | None = option(
        'Of two boxes of a class that overlap by more than this, the weaker is dropped. By '
        "default, the model's. Raise it for crowds.",
        Kind('a number from 0 to 1', _share, dict(type=number, metavar='IOU')),
    )
    multi_label: bool = switch(
        'Give an object a box for each class that passes its threshold, and not only for the '
        "best. The threshold 'all' implies it."
    )
    class_agnostic: bool = switch('Let a box suppress those of other classes too.')
    soft_nms: bool = switch('Lower the scores of overlapping boxes in place of dropping them.')
    tile: int | None = as_in(Options, 'tile')
    overlap: int | None = option(
        'The fewest pixels that neighbouring tiles share. By default, a quarter of a tile.',
        replace(whole(), wanted='a whole number above 0, in pixels'),
    )
    bands: tuple[int, ...] | None = as_in(Options, 'bands')
    batch_size: int = option('Images or tiles at a time. It changes no result.', whole(), 4)

    @property
    def is_onnx(self) -> bool:
        return self.checkpoint.lower().endswith('.onnx')
