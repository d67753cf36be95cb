"""The files of detections. Each is written as images arrive, and appears whole or not at all."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from retina_plugin.data.labels.cleaning import THIN
from retina_plugin.evaluation.records import to_xywh
from retina_plugin.files import atomic_write
from retina_plugin.spreadsheets import csv_line
from retina_plugin.toolkit.predict.detections import Detections
from retina_plugin.toolkit.predict.detector import UNSURE
from retina_plugin.toolkit.predict.inputs import Input
from retina_plugin.toolkit.video.frames import Frame

_CSV_COLUMNS = ('file_name', 'x', 'y', 'width', 'height', 'score', 'category_id', 'category_name')


@dataclass(frozen=True)
class Prediction:
    """One image's or frame's width and height, and what was found in it.

    Attributes:
        backdrop, pixels: The picture to draw on and the image itself, if they are wanted.
        alive: When tracking, the ids that later frames of this file may show.
    """

    source: Input
    size: tuple[int, int]
    found: Detections
    frame: Frame | None = None
    backdrop: Image.Image | None = None
    pixels: Any = None
    alive: frozenset[int] = frozenset()

    def by_sureness(self, sure: Sequence[float]) -> tuple[Detections, Detections]:
        """The sure boxes and the unsure ones, given the score from which each class is sure."""
        found = self.found
        return found.select(found.reach(np.array(sure))), found.unsure or found.select(slice(0))

    def uncertainty(self, sure: Sequence[float]) -> float:
        """A box adds 1 at the score from which its class is sure, and less with its distance."""
        thresholds, doubt = np.array(sure), 0.0
        reach = np.minimum(thresholds * (1 - UNSURE), 1 - thresholds), thresholds * (1 - UNSURE)
        for part, limit in zip(self.by_sureness(sure), reach):
            distance = np.abs(part.scores - thresholds[part.labels])
            doubt += (1 - distance / limit[part.labels].clip(1e-9)).clip(0).sum()
        return round(float(doubt), 3)

    def rows(self) -> Iterator[dict[str, Any]]:
        """The entries of predictions.json."""
        found, frame = self.found, self.frame
        when = dict(frame=frame.number, time=frame.time and round(frame.time, 3)) if frame else {}
        boxes = to_xywh(found.boxes.astype(float).round(2)).round(2)
        columns = boxes.tolist(), found.scores.tolist(), found.labels.tolist(), found.track_cells()
        for box, score, label, track in zip(*columns):
            yield dict(
                file_name=self.source.name,
                **when,
                bbox=box,
                score=round(score, 6),
                category_id=label,
                category_name=found.classes[label],
                **track,
            )


Writer = Callable[[Prediction], None]
Extend = Callable[[Iterable[Any]], None]  # Adds rows or entries to an open file.


@contextmanager
def json_writer(path: Path) -> Iterator[Writer]:
    """A list with an entry for each detection."""
    with atomic_write(path) as file:
        with json_list(file) as extend:
            yield lambda prediction: extend(prediction.rows())
        file.write(b'\n')


@contextmanager
def csv_writer(path: Path, frames: bool, tracked: bool) -> Iterator[Writer]:
    """A row for each detection. With `frames`, there are columns for the place in a video."""
    columns = _CSV_COLUMNS + ('frame', 'time') * frames + ('track_id',) * tracked

    def cells(row: dict[str, Any]) -> list[Any]:
        row.update(zip(('x', 'y', 'width', 'height'), row['bbox']))
        return [row.get(key) for key in columns]

    with csv_table(path, columns) as extend:
        yield lambda prediction: extend(map(cells, prediction.rows()))


@contextmanager
def counts_writer(path: Path, classes: Sequence[str], frames: bool) -> Iterator[Writer]:
    """A row for each image or frame, and a column for each class."""
    place = ['file_name', 'frame'] if frames else ['file_name']
    columns = [f'{name} (class)' if name in place else name for name in classes]

    def cells(prediction: Prediction) -> list[Any]:
        where = [prediction.source.name, prediction.frame and prediction.frame.number]
        counts = np.bincount(prediction.found.labels, minlength=len(classes))
        return where[: len(place)] + counts.tolist()

    with csv_table(path, place + columns) as extend:
        yield lambda prediction: extend([cells(prediction)])


@contextmanager
def ranking_writer(path: Path, sure: Sequence[float]) -> Iterator[Writer]:
    """A row for each image, least sure first, given the score from which each class is sure."""
    rows = []

    def write(prediction: Prediction) -> None:
        if prediction.frame is None:
            counts = map(len, prediction.by_sureness(sure))
            rows.append([prediction.source.name, prediction.uncertainty(sure), *counts])

    with csv_table(path, ['file_name', 'uncertainty', 'sure_boxes', 'unsure_boxes']) as extend:
        yield write
        extend(sorted(rows, key=itemgetter(1), reverse=True))


@contextmanager
def coco_writer(path: Path, classes: Sequence[str], sure: Sequence[float]) -> Iterator[Writer]:
    """A COCO data set that points to the images where they are. Videos are left out.

    A box is an object from its class's score in `sure` up, and an unsure one is an ignore region
    (`iscrowd`). There is no `score`, since a soft target under the cutoff trains as background.
    """
    images: list[dict[str, Any]] = []
    info = dict(description='Model-labelled by `retina predict --coco`', model_labelled=True)
    categories = [dict(id=label, name=name) for label, name in enumerate(classes)]
    ids = itertools.count(1)

    def annotations(prediction: Prediction) -> Iterator[dict[str, Any]]:
        (width, height), name = prediction.size, prediction.source.path
        images.append(dict(id=len(images) + 1, file_name=name, width=width, height=height))
        for crowd, found in enumerate(prediction.by_sureness(sure)):
            found = found.longer_than(THIN + 0.01)  # Even once rounded.
            for row in replace(prediction, found=found).rows():
                box = {key: row[key] for key in ('category_id', 'bbox')}
                box.update(area=round(row['bbox'][2] * row['bbox'][3], 2), iscrowd=crowd)
                yield dict(id=next(ids), image_id=len(images), **box, model_score=row['score'])

    with atomic_write(path) as file:
        file.write(b'{"info": %b,\n"categories": %b' % (json_bytes(info), json_bytes(categories)))
        file.write(b',\n"annotations": ')
        with json_list(file) as extend:
            yield lambda prediction: extend(() if prediction.frame else annotations(prediction))
        file.write(b',\n"images": ')
        with json_list(file) as extend:
            extend(images)
        file.write(b'}\n')


@contextmanager
def csv_table(path: Path, columns: Sequence[str]) -> Iterator[Extend]:
    """Write a CSV file, some rows at a time."""
    with atomic_write(path) as file:
        file.write('\ufeff'.encode() + csv_line(columns))  # The mark by which Excel knows UTF-8.
        yield lambda rows: file.writelines(map(csv_line, rows))


@contextmanager
def json_list(file: BinaryIO) -> Iterator[Extend]:
    """Write a JSON list, some entries at a time."""
    separators = itertools.chain([b'\n'], itertools.repeat(b',\n'))
    file.write(b'[')
    yield lambda values: file.writelines(next(separators) + json_bytes(each) for each in values)
    file.write(b'\n]')


def json_bytes(value: Any) -> bytes:
    # A file name that is not UTF-8 becomes a JSON escape, from which Python gets it back.
    return json.dumps(value, ensure_ascii=False).encode(errors='backslashreplace')
