"""A model's mistakes by file and class name, and errors.csv."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from retina_plugin.evaluation.matching import NO_BOX
from retina_plugin.evaluation.mistakes import NO_DETECTION, Kind
from retina_plugin.evaluation.outcome import Evaluation
from retina_plugin.files import atomic_write
from retina_plugin.spreadsheets import csv_line

FALSE_ALARM = 'false_alarm'  # The kind of a detection in an image that is known to be empty.
_COLUMNS = ('file_name', 'kind', 'label', 'predicted', 'score', 'x1', 'y1', 'x2', 'y2')


class Side(NamedTuple):
    """The labelled or the detected half of a mistake: a class, and an xyxy box in pixels."""

    label: int
    name: str
    box: list[float]


class Row(NamedTuple):
    """One mistake. It has at least one side, and a score if something was detected."""

    image: int
    file_name: str
    kind: Kind
    labelled: Side | None
    detected: Side | None
    score: float | None

    @property
    def sides(self) -> list[Side]:
        """The detection comes first, if there is one."""
        return [side for side in (self.detected, self.labelled) if side]


class Rows:
    """The mistakes at the thresholds that `predict` uses. A `Row` is made only when asked for.

    Attributes:
        folder: What the images' paths have in common, which file names leave out.
    """

    def __init__(self, evaluation: Evaluation) -> None:
        self.evaluation = evaluation
        self.mistakes = evaluation.review.mistakes()
        paths = [each.path for each in evaluation.results]
        self.folder = os.path.dirname(os.path.commonprefix(paths))

    def __len__(self) -> int:
        return len(self.mistakes.kinds)

    def __getitem__(self, row: int) -> Row:
        mistakes, review = self.mistakes, self.evaluation.review
        image, box, detection = mistakes.images[row], mistakes.boxes[row], mistakes.detections[row]
        result, found = self.evaluation.results[image], review.found
        labelled = detected = score = None
        if box != NO_BOX:
            labelled = self._side(review.labelled.labels[box], review.labelled.boxes[box])
        if detection != NO_DETECTION:
            detected = self._side(found.labels[detection], found.boxes[detection])
            score = round(float(found.scores[detection]), 6)
        name = result.path.removeprefix(self.folder).lstrip('/' + os.sep) or str(result.image_id)
        return Row(int(image), name, Kind(mistakes.kinds[row]), labelled, detected, score)

    def _side(self, label: int, box: Iterable[float]) -> Side:
        return Side(int(label), self.evaluation.classes[label], [round(float(x), 2) for x in box])


def write_csv(labelled: Rows | None, empty: Rows | None, path: Path) -> None:
    """A line for each mistake, after the byte order mark by which Excel knows UTF-8."""
    with atomic_write(path) as file:
        file.write('\ufeff'.encode() + csv_line(_COLUMNS))
        for rows in filter(None, (labelled, empty)):
            for row in map(rows.__getitem__, range(len(rows))):
                names = [side.name if side else '' for side in (row.labelled, row.detected)]
                kind = FALSE_ALARM if rows is empty else row.kind.name.lower()
                file.write(csv_line([row.file_name, kind, *names, row.score, *row.sides[0].box]))
