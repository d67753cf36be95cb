"""predictions.json, as `retina predict` and a bundle both write it."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

from retina_plugin.runtime.boxes import Boxes, to_xywh

SOME_SKIPPED = 3  # The exit status when the results lack an image or frames that were unreadable.


def entries(found: Boxes, classes: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Each box as COCO's results have it, with its class's name. The caller adds `file_name`."""
    boxes = to_xywh(found.boxes.astype(float).round(2)).round(2)
    for box, score, label in zip(boxes.tolist(), found.scores.tolist(), found.labels.tolist()):
        yield dict(bbox=box, score=round(score, 6), category_id=label, category_name=classes[label])


@contextmanager
def json_list(file: BinaryIO) -> Iterator[Callable[[Iterable[Any]], None]]:
    """Write a JSON list, some entries at a time."""
    separators = itertools.chain([b'\n'], itertools.repeat(b',\n'))
    file.write(b'[')
    yield lambda values: file.writelines(next(separators) + json_bytes(value) for value in values)
    file.write(b'\n]')


def json_bytes(value: Any) -> bytes:
    # A file name that is not UTF-8 becomes a JSON escape, from which Python gets it back.
    return json.dumps(value, ensure_ascii=False).encode(errors='backslashreplace')
