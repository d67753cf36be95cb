"""The files of detections. Each is written as images arrive, and appears whole or not at all."""

import csv
import io
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from retina_plugin.evaluation.records import to_xywh
from retina_plugin.files import atomic_write
from retina_plugin.predict.detections import Detections
from retina_plugin.predict.inputs import Input

_CSV_COLUMNS = ('file_name', 'x', 'y', 'width', 'height', 'score', 'category_id', 'category_name')


@dataclass(frozen=True)
class Prediction:
    """One image's size and what was found in it."""

    source: Input
    width: int
    height: int
    found: Detections

    def rows(self) -> Iterator[dict[str, Any]]:
        """The entries of predictions.json."""
        found = self.found
        boxes = to_xywh(found.boxes.astype(float).round(2)).round(2)
        for box, score, label in zip(boxes.tolist(), found.scores.tolist(), found.labels.tolist()):
            yield dict(
                file_name=self.source.name,
                bbox=box,
                score=round(score, 6),
                category_id=label,
                category_name=found.classes[label],
            )


Writer = Callable[[Prediction], None]


@contextmanager
def json_writer(path: Path) -> Iterator[Writer]:
    """A list with an entry for each detection."""
    with atomic_write(path) as file:
        with _json_list(file) as append:

            def write(prediction: Prediction) -> None:
                for row in prediction.rows():
                    append(row)

            yield write
        file.write(b'\n')


@contextmanager
def csv_writer(path: Path) -> Iterator[Writer]:
    """A row for each detection, with the byte order mark by which Excel knows UTF-8."""
    with atomic_write(path) as file:

        def write(prediction: Prediction) -> None:
            for row in prediction.rows():
                image, box, score, label, name = row.values()
                file.write(csv_line([image, *box, score, label, name]))

        file.write('\ufeff'.encode() + csv_line(_CSV_COLUMNS))
        yield write


@contextmanager
def coco_writer(path: Path, classes: Sequence[str]) -> Iterator[Writer]:
    """A COCO data set whose annotations have scores. It points to the images where they are."""
    images: list[tuple[str, int, int]] = []
    with atomic_write(path) as file:
        categories = [dict(id=label, name=name) for label, name in enumerate(classes)]
        file.write(b'{"categories": ' + _json(categories) + b',\n"annotations": ')
        count = 0
        with _json_list(file) as append:

            def write(prediction: Prediction) -> None:
                nonlocal count
                images.append((prediction.source.path, prediction.width, prediction.height))
                for row in prediction.rows():
                    count += 1
                    area = round(row['bbox'][2] * row['bbox'][3], 2)
                    box = {key: row[key] for key in ('category_id', 'bbox', 'score')}
                    append(dict(id=count, image_id=len(images), **box, area=area, iscrowd=0))

            yield write
        file.write(b',\n"images": ')
        with _json_list(file) as append:
            for number, (name, width, height) in enumerate(images, start=1):
                append(dict(id=number, file_name=name, width=width, height=height))
        file.write(b'}\n')


@contextmanager
def _json_list(file: BinaryIO) -> Iterator[Callable[[Any], None]]:
    separator = b'\n'

    def append(value: Any) -> None:
        nonlocal separator
        file.write(separator + _json(value))
        separator = b',\n'

    file.write(b'[')
    yield append
    file.write(b'\n]')


def _json(value: Any) -> bytes:
    # A file name that is not UTF-8 becomes a JSON escape, from which Python gets it back.
    return json.dumps(value, ensure_ascii=False).encode(errors='backslashreplace')


def csv_line(cells: Sequence[Any]) -> bytes:
    """One row in UTF-8, whose text stays text in a spreadsheet."""
    cells = [_inert(cell) if isinstance(cell, str) else cell for cell in cells]
    line = io.StringIO()
    # Quoted text stays one cell where a spreadsheet splits at semicolons.
    csv.writer(line, quoting=csv.QUOTE_NONNUMERIC).writerow(cells)
    return line.getvalue().encode(errors='backslashreplace')


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    runs = text.startswith(('\t', '\r')) or text.lstrip().startswith(('=', '+', '-', '@'))
    return f"'{text}" if runs else text
