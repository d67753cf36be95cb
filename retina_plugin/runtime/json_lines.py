"""Files with a line of JSON for each result, which a kill can only cut short."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from retina_plugin.files import writing
from retina_plugin.runtime.boxes import Boxes

Entry = dict[str, Any]


def append_line(path: Path, entry: Entry) -> None:
    with writing(path), open(path, 'ab') as file:
        write_line(file, entry)


def write_line(file: BinaryIO, entry: Entry) -> None:
    file.write(json.dumps(entry).encode() + b'\n')
    file.flush()


def whole_lines(path: Path) -> Iterator[tuple[Entry, int]]:
    """`read_lines`, of a file that may not exist yet."""
    if path.exists():
        with open(path, 'rb') as file:
            yield from read_lines(file)


def read_lines(file: BinaryIO) -> Iterator[tuple[Entry, int]]:
    """Each line's entry, and the byte at which it ends. A kill may have cut the last one short."""
    end = file.seek(0)
    for line in file:
        try:
            entry = json.loads(line)
        except ValueError:
            return
        end += len(line)
        if line.endswith(b'\n'):
            yield entry, end


def boxes_as_json(found: Boxes) -> Entry:
    """With every digit, so that reading gives the same bits."""
    return dict(
        boxes=found.boxes.tolist(),
        scores=found.scores.tolist(),
        labels=found.labels.tolist(),
        capped=bool(found.capped),
    )


def boxes_of_json(entry: Entry) -> Boxes:
    return Boxes(
        boxes=np.array(entry['boxes'], np.float32).reshape(-1, 4),
        scores=np.array(entry['scores'], np.float32),
        labels=np.array(entry['labels'], np.int64),
        capped=entry['capped'],
    )
