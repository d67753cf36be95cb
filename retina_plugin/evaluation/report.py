"""What `retina test` shows beside the AP: a table by class, and two pictures."""

import io
from pathlib import Path

import numpy as np
from mmengine.logging import print_log
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from retina_plugin.evaluation.confusion import confusion_in, most_confused
from retina_plugin.evaluation.counting import Count
from retina_plugin.evaluation.outcome import Evaluation
from retina_plugin.evaluation.plots import Line, draw_confusion, draw_curves
from retina_plugin.evaluation.scoring import MATCH_IOU
from retina_plugin.messages import points

_FIGURES = ('AP', 'AP50', 'threshold', 'precision', 'recall', 'F1')
_ROWS = 100  # COCO's 80 classes all fit.
_WEAKEST = 30


def report(evaluation: Evaluation, folder: Path) -> None:
    """Log the table, and draw pr_curves.png and confusion_matrix.png in `folder`."""
    curves = folder / 'pr_curves.png'
    confusion = folder / 'confusion_matrix.png'
    lines = []
    for name, scored in evaluation.by_class.items():
        at = evaluation.points[name]
        dot = (at.recall, at.precision) if at.recall else None
        lines.append(
            Line(name, scored.ap50, np.c_[scored.curve.recall, scored.curve.precision], dot)
        )
    draw_curves(lines, MATCH_IOU, curves)
    draw_confusion(*most_confused(confusion_in(evaluation.review)), evaluation.classes, confusion)
    print_log(
        f'Scores by class:\n{_class_table(evaluation)}\n'
        f'Precision, recall and F1 (at IoU {MATCH_IOU}) and the counts are of the boxes that '
        "`retina predict` gives,\nat the model's own thresholds. The count error is how far an "
        f"image's count is from its labels,\non average.\nDrew {curves} and {confusion}",
        'current',
    )


def _class_table(evaluation: Evaluation) -> str:
    """One row a class, or the weakest of very many. A dash is a figure that is undefined here."""
    table = Table('class', box=box.ASCII2)
    for heading in ('boxes', *_FIGURES, 'counted', 'count error'):
        table.add_column(heading, justify='right')
    names = evaluation.classes
    scores = evaluation.by_class
    note = ''
    if len(names) > _ROWS:
        names = sorted(scores, key=lambda name: scores[name].ap)[:_WEAKEST]
        note = (
            f'\nOf {len(evaluation.classes):,} classes, these {len(names)} have the lowest AP. '
            'metrics.json has them all.'
        )
    for name in names:
        table.add_row(Text(name), *_cells(evaluation, name))
    text = io.StringIO()
    Console(file=text, width=160, color_system=None, force_jupyter=False).print(table)
    return text.getvalue().rstrip() + note


def _cells(evaluation: Evaluation, name: str) -> list[str]:
    count = evaluation.counts.get(name, Count(0, 0, 0))
    counts = [str(count.counted), f'{count.error:.2f}']
    scored = evaluation.by_class.get(name)
    if scored is None:
        return ['0', *['-'] * len(_FIGURES), *counts]
    at = evaluation.points[name]
    fractions = [f'{figure:.3f}' for figure in (at.threshold, at.precision, at.recall, at.f1)]
    return [str(scored.objects), points(scored.ap), points(scored.ap50), *fractions, *counts]
