"""Draw docs/zoo.png, AP against time, from the first table of docs/model_zoo.md.

python benchmarks/zoo_picture.py
"""

import itertools
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / 'docs'
OURS = '#1f6fb5'
PEERS = '#777777'
TIME_TICKS = [1, 2, 5, 10, 20, 50]


def read_rows(page: Path) -> list[dict[str, str]]:
    """The page's first table, as a dict for each row, with no mark-up."""
    lines = page.read_text(encoding='utf-8').splitlines()
    from_table = itertools.dropwhile(lambda line: not line.startswith('|'), lines)
    table = []
    for line in itertools.takewhile(lambda line: line.startswith('|'), from_table):
        table.append([cell.strip(' *`') for cell in line.strip('|').split('|')])
    titles, _rule, *rows = table
    return [dict(zip(titles, row)) for row in rows]


def point_of(row: dict[str, str], prefix: str = '') -> tuple[float, float]:
    """The row's time, as a multiple of YOLOv8n's, and its AP."""
    return float(row[f'{prefix}time'].removesuffix('x')), float(row[f'{prefix}AP'])


def main() -> None:
    figure = Figure(figsize=(7, 4), layout='constrained')
    axes = figure.subplots()
    for row in read_rows(DOCS / 'model_zoo.md'):
        name = row['model']
        point = point_of(row)
        if name.startswith('YOLO'):
            axes.plot(*point, 's', color=PEERS, label='YOLO, with its published AP')
        else:
            axes.plot(*point, 'o', color=OURS, label='Ours, in float32')
        if row['INT8 AP']:
            int8_point = point_of(row, 'INT8 ')
            axes.plot(*zip(point, int8_point), ':', color=OURS)
            axes.plot(*int8_point, 'o', color=OURS, markerfacecolor='white', label='Ours, in INT8')
        axes.annotate(name, point, xytext=(7, -3), textcoords='offset points')

    axes.set_xscale('log')
    axes.set_xticks(TIME_TICKS, [f'{tick}x' for tick in TIME_TICKS])
    axes.minorticks_off()
    axes.margins(x=0.16, y=0.1)
    axes.set_xlabel("Time for an image on 2 cores, as a multiple of YOLOv8n's")
    axes.set_ylabel("AP on Aquarium's validation images")
    axes.grid(alpha=0.3)
    handles, labels = axes.get_legend_handles_labels()
    one_for_each_label = dict(zip(labels, handles))
    axes.legend(one_for_each_label.values(), one_for_each_label.keys(), loc='upper left')
    figure.savefig(DOCS / 'zoo.png', dpi=110)


if __name__ == '__main__':
    main()
