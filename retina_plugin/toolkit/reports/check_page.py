"""A checkup as one HTML page that needs no other file."""

import base64
import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter
from PIL import Image

from retina_plugin.runtime.images.input import Input
from retina_plugin.toolkit.check import wording
from retina_plugin.toolkit.check.audit import overview
from retina_plugin.toolkit.check.checkup import AnchorStudy, Checkup
from retina_plugin.toolkit.check.coverage import Reach
from retina_plugin.toolkit.reports.pages import embedded, write_page

PAGE = 'index.html'

# Told apart with any kind of colour blindness.
_LEGEND = {
    Reach.MATCHED: ('matched', '#0072b2'),
    Reach.FALLBACK: ('fallback claim only', '#f0b000'),
    Reach.NONE: ('no anchor', '#e01020'),
}
_PICTURES = 12
_PICTURE_SIZE = 640
_BOXES_DRAWN = 2000
_POINTS_DRAWN = 10_000


def write_report(checkup: Checkup, folder: Path) -> Path:
    """Write `folder/index.html` and give its path. Raises UserError if it can't be written."""
    summary, study = checkup.as_dict(), checkup.anchors
    totals = {
        name: sum(split['by_class'][name] for split in summary['splits'].values())
        for name in summary['classes']
    }
    return write_page(
        'report.html',
        folder / PAGE,
        **summary,
        summary=summary,
        wording=wording,
        size_plot=study and _plot_sizes(study),
        pictures=study and _worst_pictures(study, checkup.classes, checkup.reading),
        totals=totals,
        legend=_LEGEND.values(),
    )


def _plot_sizes(study: AnchorStudy) -> str:
    """Base64 PNG. It holds none of the user's text, which the page shows in the browser's fonts."""
    boxes, reach = study.coverage.boxes, study.coverage.reach
    sides = (boxes[:, 2:] - boxes[:, :2]).clip(0.5)
    sizes = np.sqrt(sides.prod(1))
    figure = Figure(figsize=(11, 4.4), layout='constrained')
    scatter, histogram = figure.subplots(1, 2)
    for state, (label, colour) in _LEGEND.items():
        points = sides[reach == state][:_POINTS_DRAWN]
        scatter.scatter(*points.T, s=10, c=colour, alpha=0.6, linewidths=0, label=label)
    anchors = np.concatenate(study.matcher.generator.base_anchors)
    shapes = (anchors[:, 2:] - anchors[:, :2]).T
    scatter.scatter(*shapes, marker='+', c='black', linewidths=0.8, label='anchor shape')
    scatter.set(title='Box shapes at the input size', xlabel='width, px', ylabel='height, px')
    scatter.set_yscale('log', base=2)
    scatter.legend(loc='upper left', fontsize='small')
    histogram.hist(
        [sizes[reach == state] for state in _LEGEND],
        np.geomspace(sizes.min() / 1.5, sizes.max() * 1.5, 40).tolist(),
        stacked=True,
        color=[colour for _, colour in _LEGEND.values()],
    )
    histogram.set(title='Box sizes', xlabel='square root of area, px', ylabel='boxes')
    for axes in (scatter, histogram):
        axes.set_xscale('log', base=2)
        axes.xaxis.set_major_formatter(ScalarFormatter())
    scatter.yaxis.set_major_formatter(ScalarFormatter())
    buffer = io.BytesIO()
    figure.savefig(buffer, format='png', dpi=110)
    return base64.b64encode(buffer.getvalue()).decode()


def _worst_pictures(study: AnchorStudy, classes: list[str], reading: Input) -> Iterator[dict]:
    split, rows, reach = study.split, study.coverage.rows, study.coverage.reach
    owners = split.boxes.image[rows]
    badness = np.bincount(owners, weights=reach**2)  # A box with no anchor counts as four.
    for image in sorted(set(owners), key=lambda image: (-badness[image], image))[:_PICTURES]:
        mine = np.flatnonzero(owners == image)
        drawn = mine[np.argsort(reach[mine], kind='stable')][-_BOXES_DRAWN:]  # The worst on top.
        boxes = [
            {
                'xyxy': split.boxes.xyxy[rows[box]].round(1).tolist(),
                'name': classes[split.boxes.label[rows[box]]],
                'state': _LEGEND[reach[box]],
            }
            for box in drawn
        ]
        path, size = split.images.path[image], split.images.size[image].tolist()
        poor = int((reach[mine] != Reach.MATCHED).sum())
        jpeg = embedded(Image.fromarray(overview(split, image, _PICTURE_SIZE, reading)))
        yield dict(path=path, size=size, jpeg=jpeg, poorly_covered=poor, boxes=boxes)
