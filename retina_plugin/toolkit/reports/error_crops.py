"""Which mistakes the page shows, and a small picture of each."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from retina_plugin.errors import UserError
from retina_plugin.evaluation.columns import places_in_runs
from retina_plugin.evaluation.mistakes import Kind
from retina_plugin.runtime.images.raster import open_raster
from retina_plugin.runtime.images.values import Window
from retina_plugin.toolkit.reports.error_rows import Row, Rows
from retina_plugin.toolkit.reports.pages import embedded

PER_KIND = 60
_PICTURE_SIZE = 224
_CONTEXT = 1.6  # A crop's side, in sides of the boxes in it.
_SMALLEST = 48  # Pixels of the image.


@dataclass(frozen=True)
class Crop:
    """A base64 JPEG of an xyxy window. It is empty if the image could not be read."""

    row: Row
    window: Window = (0, 0, 1, 1)
    jpeg: str = ''


def chosen(rows: Rows) -> list[int]:
    """Of each kind, half are the most confident. For the rest the classes take turns, so that a
    common class can't fill the page.
    """
    review, mistakes, picks = rows.evaluation.review, rows.mistakes, []
    for kind in Kind:
        these = np.flatnonzero(mistakes.kinds == kind)
        first, rest = these[: PER_KIND // 2], these[PER_KIND // 2 :]
        if kind == Kind.MISSED:
            labels = review.labelled.labels[mistakes.boxes[rest]]
        else:
            labels = review.found.labels[mistakes.detections[rest]]
        by_class = np.argsort(labels, kind='stable')
        turns = by_class[np.lexsort((by_class, places_in_runs(labels[by_class])))]
        picks += [*first, *rest[turns[: PER_KIND - len(first)]]]
    return sorted(picks)


def crops(rows: Rows) -> list[Crop]:
    """The chosen mistakes, in the order of errors.csv. Each image is opened once."""
    picks, made = chosen(rows), dict[int, Crop]()
    image_of = rows.mistakes.images.__getitem__
    for _, run in itertools.groupby(sorted(picks, key=image_of), image_of):
        here = {pick: rows[pick] for pick in run}
        try:
            made |= dict(zip(here, _cut(rows, list(here.values()))))
        except UserError:  # The scores stand, though the file has gone or is not a local one.
            made |= {pick: Crop(row) for pick, row in here.items()}
    return [made[pick] for pick in picks]


def _cut(rows: Rows, here: list[Row]) -> Iterator[Crop]:
    result = rows.evaluation.results[here[0].image]
    pixels = open_raster(result.path, rows.evaluation.reading, result.size)
    for row in here:
        x1, y1, x2, y2 = window = _window(row, pixels.shape[1::-1])
        picture = Image.fromarray(pixels[y1:y2, x1:x2])
        picture.thumbnail((_PICTURE_SIZE, _PICTURE_SIZE))
        yield Crop(row, window, embedded(picture))


def _window(row: Row, size: tuple[int, ...]) -> Window:
    """A square around the boxes, moved and then cut to lie inside the image."""
    corners = np.reshape([side.box for side in row.sides], (-1, 2))
    low, high = corners.min(axis=0), corners.max(axis=0)
    sides = np.minimum(max(_CONTEXT * (high - low).max(), _SMALLEST), size).astype(int)
    start = np.clip((low + high - sides) / 2, 0, size - sides).astype(int)
    return tuple(np.r_[start, start + sides].tolist())
