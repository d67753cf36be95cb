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

_FIGURES = ('AP', 'AP50', 'threshold', 'precision', 'recall', 'F1')
_ROWS = 100  # COCO's 80 classes all fit.
_WEAKEST = 30


def report(evaluation: Evaluation, folder: Path) -> None:
    """Log the table, and draw pr_curves.png and confusion_matrix.png in `folder`."""
    curves, confusion = folder / 'pr_curves.png', folder / 'confusion_matrix.png'
    lines = []
    for name, each in evaluation.by_class.items():
        at, points = evaluation.points[name], np.c_[each.curve.recall, each.curve.precision]
        dot = (at.recall, at.precision) if at.recall else None
        lines.append(Line(name, each.ap50, points, dot))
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
    names, scores, note = evaluation.classes, evaluation.by_class, ''
    if len(names) > _ROWS:
        names = sorted(scores, key=lambda name: scores[name].ap)[:_WEAKEST]
        note = (
            f'\nOf {len(evaluation.classes):,} classes, these {len(names)} have the lowest AP. '
            'metrics.json has them all.'
        )
    for name in names:
        each, count = scores.get(name), evaluation.counts.get(name, Count(0, 0, 0))
        figures = [each.ap, each.ap50] if each else []
        if at := evaluation.points.get(name):
            figures += [at.threshold, at.precision, at.recall, at.f1]
        cells = [f'{figure:.3f}' for figure in figures] + ['-'] * (len(_FIGURES) - len(figures))
        cells += [str(count.counted), f'{count.error:.2f}']
        table.add_row(Text(name), str(each.objects if each else 0), *cells)
    text = io.StringIO()
    Console(file=text, width=160, color_system=None, force_jupyter=False).print(table)
    return text.getvalue().rstrip() + note
