"""What `retina test` shows beside the AP: a table by class, and two pictures."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from mmengine.logging import print_log
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from retina_plugin.evaluation.confusion import confusion_matrix
from retina_plugin.evaluation.curves import DEFAULT_THRESHOLD
from retina_plugin.evaluation.plots import draw_confusion, draw_curves
from retina_plugin.evaluation.records import ImageResult
from retina_plugin.evaluation.scoring import MATCH_IOU, Scores


def write_report(
    results: Sequence[ImageResult], scores: Scores, classes: Sequence[str], folder: Path
) -> None:
    """Log the table, and draw pr_curves.png and confusion_matrix.png in `folder`."""
    thresholds = np.full(len(classes), DEFAULT_THRESHOLD)
    for label, each in scores.classes.items():
        if best := each.curve.best():
            thresholds[label] = best.threshold
    curves, confusion = folder / 'pr_curves.png', folder / 'confusion_matrix.png'
    draw_curves(scores.classes, classes, curves)
    draw_confusion(confusion_matrix(results, thresholds), classes, confusion)
    print_log(
        f"Precision, recall and F1 are at IoU {MATCH_IOU} and each class's best threshold on these "
        f'{len(results)} images.\n{class_table(scores, classes)}\nDrew {curves} and {confusion}',
        'current',
    )


def class_table(scores: Scores, classes: Sequence[str]) -> str:
    """One row a class. A dash stands for a figure that these images don't define."""
    table = Table('class', box=box.ASCII2)
    for heading in ('boxes', 'AP', 'AP50', 'threshold', 'precision', 'recall', 'F1'):
        table.add_column(heading, justify='right')
    for label, name in enumerate(classes):
        each = scores.classes.get(label)
        figures = [each.ap, each.ap50] if each else []
        if each and (best := each.curve.best()):
            figures += [best.threshold, best.precision, best.recall, best.f1]
        cells = [f'{figure:.3f}' for figure in figures] + ['-'] * (6 - len(figures))
        table.add_row(Text(name), str(each.objects if each else 0), *cells)
    text = io.StringIO()
    Console(file=text, width=160, color_system=None, force_jupyter=False).print(table)
    return text.getvalue().rstrip()
