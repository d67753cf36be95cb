"""What was found in each tile of a large image, as one map may take hours by itself."""

import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from retina_plugin.files import writing
from retina_plugin.runtime.boxes import Boxes
from retina_plugin.runtime.json_lines import (
    Entry,
    append_line,
    boxes_as_json,
    boxes_of_json,
    whole_lines,
)
from retina_plugin.runtime.path import Sight
from retina_plugin.runtime.predictor import Predictor
from retina_plugin.toolkit.predict.reading import Loaded

_LARGE = 50  # Tiles' areas. A smaller image is soon done again.


class TileJournal:
    """Stands in for a predictor's viewer. A large image gets a file with a line for each tile."""

    def __init__(self, folder: Path, predictor: Predictor) -> None:
        self._folder = folder
        self._predictor = predictor
        self._path: Path | None = None
        self._earlier: deque[tuple[Entry, int]] = deque()
        self._used = 0  # Bytes of the file that hold the tiles given so far.

    def start(self, image: Loaded) -> None:
        """The tiles that follow are of this image."""
        tile = self._predictor.input.tile
        width, height = image.size
        self._path = None
        if tile and not image.frame and width * height >= _LARGE * tile**2:
            self._path = self._folder / f'{image.source.number}.jsonl'
            self._earlier = deque(whole_lines(self._path))
            self._used = 0

    def __call__(self, views: Iterable[Any]) -> Iterator[Sight]:
        viewer = self._predictor.viewer
        if self._path is None:
            yield from viewer(views)
            return
        remaining = iter(views)
        while batch := list(itertools.islice(remaining, viewer.batch_size)):
            is_done = len(batch) <= len(self._earlier)
            found = self._recall(len(batch)) if is_done else self._look(batch, self._path)
            yield from map(Sight, found)

    def _recall(self, count: int) -> list[Boxes]:
        lines = [self._earlier.popleft() for _ in range(count)]
        _, self._used = lines[-1]
        return [boxes_of_json(entry) for entry, _ in lines]

    def _look(self, batch: list[Any], path: Path) -> list[Boxes]:
        found = list(map(self._predictor.rules.seen, self._predictor.viewer(batch)))
        self._earlier.clear()
        with writing(path):
            self._folder.mkdir(exist_ok=True)
            path.touch()
            os.truncate(path, self._used)  # A stop may have left part of a batch.
        for boxes in found:
            append_line(path, boxes_as_json(boxes))
        self._used = path.stat().st_size
        return found
