"""The error report: errors.csv, and one HTML page that needs no other file."""

import base64
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from retina_plugin.evaluation.confusion import confusion_in, most_confused
from retina_plugin.evaluation.false_alarms import FalseAlarms
from retina_plugin.evaluation.mistakes import NO_DETECTION, Kind
from retina_plugin.evaluation.outcome import Evaluation
from retina_plugin.fonts import shortened
from retina_plugin.messages import points
from retina_plugin.toolkit.reports.error_crops import PER_KIND, crops
from retina_plugin.toolkit.reports.error_rows import FALSE_ALARM, Rows, write_csv
from retina_plugin.toolkit.reports.pages import write_page

_MEANINGS = {
    Kind.WRONG_CLASS: 'A detection on a box that is labelled as another class',
    Kind.UNLABELLED: 'A detection on no box: a false alarm, or an object that was never labelled',
    Kind.LOOSE_BOX: 'The right class, but it overlaps the labelled box too little',
    Kind.DUPLICATE: 'Another detection of a box that was already found',
    Kind.MISSED: 'A labelled box with no detection on it',
}
# The page's policy lets this script run, and no other.
_SCRIPT = """
const [byClass, byKind] = document.querySelectorAll('select');
function filter() {
  let shown = 0;
  for (const crop of document.querySelectorAll('figure[data-kind]')) {
    crop.hidden = !((!byKind.value || crop.dataset.kind === byKind.value) &&
                    (!byClass.value || crop.dataset.classes.split(' ').includes(byClass.value)));
    shown += !crop.hidden;
  }
  const totals = JSON.parse(byClass.selectedOptions[0].dataset.totals);
  const total = byKind.value ? totals[byKind.value] : totals.reduce((a, b) => a + b);
  document.querySelector('output').value = `Showing ${shown} of ${total.toLocaleString('en')}.`;
}
addEventListener('change', filter);
addEventListener('pageshow', filter);
"""


def write_errors(
    evaluation: Evaluation | None, folder: Path, alarms: FalseAlarms | None = None
) -> Path:
    """Write errors.csv and errors.html in `folder`, and give the page's path.

    The page's size has a bound, however many images, classes and mistakes there are.

    Raises:
        UserError: A file could not be written.
    """
    rows = Rows(evaluation) if evaluation else None
    empty = Rows(alarms.as_evaluation()) if alarms else None
    write_csv(rows, empty, folder / 'errors.csv')
    return write_page(
        'errors.html',
        folder / 'errors.html',
        **({} if rows is None else _on_labelled(rows)),
        **({} if empty is None else dict(alarms=alarms, empty=empty, worst=crops(empty))),
        classes=(evaluation or alarms).classes,  # type: ignore[union-attr]
        false_alarm=FALSE_ALARM,
        per_kind=PER_KIND,
        points=points,
        shortened=shortened,
        script=_SCRIPT,
        script_hash=base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode(),
    )


def _on_labelled(rows: Rows) -> dict[str, Any]:
    evaluation, pictures = rows.evaluation, crops(rows)
    pictured = {side.label for crop in pictures for side in crop.row.sides}
    return dict(
        evaluation=evaluation,
        rows=rows,
        meanings=_MEANINGS,
        costs=evaluation.costs() if evaluation.by_class else None,
        totals=np.bincount(rows.mistakes.kinds, minlength=len(Kind)).tolist(),
        class_totals=_totals_by_class(rows, sorted(pictured, key=evaluation.classes.__getitem__)),
        confusion=most_confused(confusion_in(evaluation.review)),
        crops=pictures,
    )


def _totals_by_class(rows: Rows, labels: Iterable[int]) -> dict[int, list[int]]:
    """How many mistakes of each kind have a class as their label or their prediction."""
    review, mistakes = rows.evaluation.review, rows.mistakes
    counts = np.zeros((review.num_classes, len(Kind)), dtype=np.int64)
    detected = mistakes.detections != NO_DETECTION
    predicted = review.found.labels[mistakes.detections[detected]]
    np.add.at(counts, (predicted, mistakes.kinds[detected]), 1)
    others = np.isin(mistakes.kinds, [Kind.WRONG_CLASS, Kind.MISSED])
    np.add.at(counts, (review.labelled.labels[mistakes.boxes[others]], mistakes.kinds[others]), 1)
    return {label: counts[label].tolist() for label in labels}
