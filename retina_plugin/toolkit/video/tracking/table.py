"""tracks.csv, which has a row for each object."""

from collections import Counter
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from retina_plugin.toolkit.predict.prediction import Prediction, Writer
from retina_plugin.toolkit.predict.writers import csv_table

_COLUMNS = (
    *('file_name', 'track_id', 'class'),
    *('first_frame', 'last_frame', 'first_time', 'last_time', 'score'),
)


@dataclass
class _Object:
    """Its first and last entries in predictions.json, and each class's summed and best score."""

    first: dict[str, Any]
    last: dict[str, Any]
    votes: dict[str, float] = field(default_factory=dict)
    best: dict[str, float] = field(default_factory=dict)

    def add(self, row: dict[str, Any]) -> None:
        self.last = row
        name = row['category_name']
        score = row['score']
        self.votes[name] = self.votes.get(name, 0) + score
        self.best[name] = max(self.best.get(name, 0), score)

    @property
    def name(self) -> str:
        return max(self.votes, key=self.votes.__getitem__)

    def cells(self) -> list[Any]:
        span = [end[key] for key in ('frame', 'time') for end in (self.first, self.last)]
        which = self.first['file_name'], self.first['track_id']
        return [*which, self.name, *span, self.best[self.name]]


@contextmanager
def tracks_writer(path: Path, counts: Counter[str]) -> Iterator[Writer]:
    """An object is written, added to `counts` and forgotten once the tracker has let it go."""
    objects: dict[int, _Object] = {}

    def keep_only(alive: Container[int]) -> None:
        gone = [objects.pop(key) for key in sorted(objects) if key not in alive]
        extend(tracked.cells() for tracked in gone)
        counts.update(tracked.name for tracked in gone)

    def write(prediction: Prediction) -> None:
        for row in prediction.rows():
            key = row.get('track_id')
            if key:
                objects.setdefault(key, _Object(row, row)).add(row)
        keep_only(prediction.alive)

    with csv_table(path, _COLUMNS) as extend:
        yield write
        keep_only(())  # A job that was stopped ends with objects in sight.
