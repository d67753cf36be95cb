"""The tables of detections. Each takes a prediction at a time, and appears whole or not at all."""

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Any

from retina_plugin.files import atomic_write
from retina_plugin.runtime.results import entries, json_bytes, json_list
from retina_plugin.spreadsheets import csv_line
from retina_plugin.toolkit.predict.exif import Shot
from retina_plugin.toolkit.predict.prediction import Prediction, Writer

_CSV_COLUMNS = ('file_name', 'x', 'y', 'width', 'height', 'score', 'category_id', 'category_name')


@contextmanager
def json_writer(path: Path) -> Iterator[Writer]:
    """A list with an entry for each detection."""
    with atomic_write(path) as file:
        with json_list(file) as extend:
            yield lambda prediction: extend(prediction.rows())
        file.write(b'\n')


@contextmanager
def csv_writer(path: Path, frames: bool, tracked: bool, shots: bool) -> Iterator[Writer]:
    """A row for each detection. Each switch adds its columns."""
    columns = list(_CSV_COLUMNS)
    if frames:
        columns += ['frame', 'time']
    if tracked:
        columns += ['track_id']
    if shots:
        columns += Shot._fields

    def lines(prediction: Prediction) -> Iterator[list[Any]]:
        shot = prediction.shot._asdict() if prediction.shot else {}
        for row in prediction.rows():
            row.update(zip(('x', 'y', 'width', 'height'), row['bbox']), **shot)
            yield [row.get(column) for column in columns]

    with csv_table(path, columns) as extend:
        yield lambda prediction: extend(lines(prediction))


@contextmanager
def counts_writer(
    path: Path, classes: Sequence[str], frames: bool, shots: bool
) -> Iterator[Writer]:
    """A row for each image or frame, and a column for each class. Each switch adds its columns."""
    before = ['file_name', 'frame'] if frames else ['file_name']
    after = Shot._fields if shots else ()

    def cells(prediction: Prediction) -> list[Any]:
        row: list[Any] = [prediction.source.name]
        if frames:
            row.append(prediction.frame.number if prediction.frame else None)
        row += prediction.counts()
        if shots:
            row += prediction.shot or Shot()
        return row

    columns = [*before, *class_columns(classes, others=[*before, *after]), *after]
    with csv_table(path, columns) as extend:
        yield lambda prediction: extend([cells(prediction)])


def class_columns(classes: Sequence[str], others: Container[str]) -> list[str]:
    """A column's name for each class, which none of the `others` has."""
    return [f'{name} (class)' if name in others else name for name in classes]


@contextmanager
def ranking_writer(path: Path, sure: Sequence[float]) -> Iterator[Writer]:
    """A row for each image, least sure first, given the score from which each class is sure."""
    rows = []

    def write(prediction: Prediction) -> None:
        if prediction.frame is None:
            counts = map(len, prediction.by_sureness(sure))
            rows.append((prediction.source.name, prediction.uncertainty(sure), *counts))

    with csv_table(path, ['file_name', 'uncertainty', 'sure_boxes', 'unsure_boxes']) as extend:
        yield write
        extend(sorted(rows, key=itemgetter(1), reverse=True))


@contextmanager
def coco_writer(path: Path, classes: Sequence[str], sure: Sequence[float]) -> Iterator[Writer]:
    """A COCO data set that points to the images where they are. Videos are left out.

    A box is an object from its class's score in `sure` up, and an unsure one is an ignore region
    (`iscrowd`). There is no `score`, since a soft target under the cutoff trains as background.
    """
    from retina_plugin.data.labels.cleaning import THIN  # Most jobs need no reader of labels.

    images: list[tuple[str, int, int]] = []
    info = dict(description='Model-labelled by `retina predict --coco`', model_labelled=True)
    categories = [dict(id=label, name=name) for label, name in enumerate(classes)]
    ids = itertools.count(1)

    def annotations(prediction: Prediction) -> Iterator[dict[str, Any]]:
        if prediction.frame:
            return
        images.append((prediction.source.path, *prediction.size))
        for is_crowd, found in enumerate(prediction.by_sureness(sure)):
            for entry in entries(found.longer_than(THIN + 0.01), classes):  # Even once rounded.
                _, _, width, height = entry['bbox']
                yield dict(
                    id=next(ids),
                    image_id=len(images),
                    category_id=entry['category_id'],
                    bbox=entry['bbox'],
                    area=round(width * height, 2),
                    iscrowd=is_crowd,
                    model_score=entry['score'],
                )

    with atomic_write(path) as file:
        file.write(b'{"info": %b,\n"categories": %b' % (json_bytes(info), json_bytes(categories)))
        file.write(b',\n"annotations": ')
        with json_list(file) as extend:
            yield lambda prediction: extend(annotations(prediction))
        file.write(b',\n"images": ')
        with json_list(file) as extend:
            extend(
                dict(id=number, file_name=name, width=width, height=height)
                for number, (name, width, height) in enumerate(images, start=1)
            )
        file.write(b'}\n')


@contextmanager
def csv_table(path: Path, columns: Sequence[str]) -> Iterator[Callable[[Iterable[Any]], None]]:
    """Write a CSV file, some rows at a time."""
    with atomic_write(path) as file:
        file.write('\ufeff'.encode() + csv_line(columns))  # The mark by which Excel knows UTF-8.
        yield lambda rows: file.writelines(map(csv_line, rows))
