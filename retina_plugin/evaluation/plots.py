"""Pictures of precision against recall, and of the confusion matrix."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.text import Text

from retina_plugin.files import atomic_write
from retina_plugin.fonts import DEFAULT_FONT, font_for, shortened
from retina_plugin.messages import points

_NAMED_CURVES = 10  # As many as there are colours to tell apart.
_POINTS = 200  # Of a curve that is not named.


class Line(NamedTuple):
    """A class's curve: (N, 2) recall and precision, and the point that `predict` works at."""

    name: str
    ap50: float
    points: np.ndarray
    dot: tuple[float, float] | None


def draw_curves(curves: Sequence[Line], iou: float, path: Path) -> None:
    """Draw every class's curve. With many classes, those with the lowest AP50 are named."""
    figure = Figure(figsize=(8, 5), layout='constrained')
    axes = figure.subplots()
    lines = []
    order = np.argsort([curve.ap50 for curve in curves], kind='stable')
    named, others = ([curves[i] for i in sorted(part)] for part in np.split(order, [_NAMED_CURVES]))
    thinned = [curve.points[:: len(curve.points) // _POINTS + 1] for curve in others]
    # The more there are, the fainter each is, so that their bulk shows.
    faint = dict(color='0.5', alpha=np.clip(10 / max(len(others), 1), 0.03, 0.3), linewidth=0.8)
    axes.add_collection(LineCollection(thinned, zorder=1, **faint))
    for curve in named:
        # The curve starts level with its first point, so that one detection still shows.
        lines += axes.plot(*np.r_[curve.points[:1] * (0, 1), curve.points].T, linewidth=1.8)
        if curve.dot:
            axes.plot(*curve.dot, 'o', color=lines[-1].get_color(), mec='white')
    axes.set(xlim=(0, 1.02), ylim=(0, 1.02), xlabel='Recall', ylabel='Precision')
    axes.set_title(f'Precision and recall at IoU {iou}. Dots mark what predict gives.', loc='left')
    axes.spines[['top', 'right']].set_visible(False)
    axes.grid(color='0.93')
    if lines:
        title = f'Lowest AP50 of {len(curves)} classes' if others else 'AP50'
        legend = figure.legend(
            lines, ['class'] * len(lines), loc='outside right upper', title=title, frameon=False
        )
        for text, curve in zip(legend.get_texts(), named):
            _write(text, f'{points(curve.ap50)}  {shortened(curve.name)}')
    save_figure(figure, path, dpi=130)


def draw_confusion(
    shown: list[int], cells: np.ndarray, shares: np.ndarray, classes: Sequence[str], path: Path
) -> None:
    """Draw the counts for the labels that are `shown`, shaded by their shares of their rows."""
    side = 4.5 + 0.4 * len(shown)
    figure = Figure(figsize=(side + 0.5, side), layout='constrained')
    axes = figure.subplots()
    axes.imshow(shares, cmap='Blues', vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(cells):
        if count:
            colour = 'white' if shares[row, column] > 0.55 else 'black'
            axes.text(column, row, str(count), ha='center', va='center', color=colour)
    names = [shortened(classes[label]) for label in shown]
    for axis, last in ((axes.xaxis, '(missed)'), (axes.yaxis, '(nothing)')):
        axis.set_ticks(range(len(names) + 1), [*names, last], parse_math=False)
        for text in axis.get_ticklabels():
            _write(text, text.get_text())
    for text in axes.get_xticklabels():
        text.set(rotation=40, ha='right', rotation_mode='anchor')
    axes.set(xlabel='Detected as', ylabel='Labelled as')
    part = f'\nThe {len(shown)} classes with most mistakes' if len(shown) < len(classes) else ''
    axes.set_title(f'The boxes that predict gives{part}', loc='left')
    save_figure(figure, path, dpi=130)


def _write(text: Text, words: str) -> None:
    """Show `words` as they are, not as TeX, in a font that has their letters."""
    text.set(text=words, parse_math=False)
    text.get_fontproperties().set_file(font_for(words) or DEFAULT_FONT)


def save_figure(figure: Figure, path: Path, dpi: int = 120) -> None:
    """Write a PNG, whole or not at all."""
    with warnings.catch_warnings(), atomic_write(path) as file:
        warnings.filterwarnings('ignore', 'Glyph .* missing')  # One warning a letter otherwise.
        figure.savefig(file, format='png', dpi=dpi)
