"""`Checkup.as_dict` as text, in the tables and sentences that the terminal and the page share."""

from collections.abc import Iterable

from rich.cells import cell_len

from retina_plugin.data.labels.findings import Finding, printable

SIZES_TITLE = 'Training boxes, by the view that shows them, and their lengths there'


def describe(summary: dict, findings: Iterable[Finding]) -> str:
    """What `retina check` prints."""
    anchors = summary['anchors']
    parts = ['\n'.join(map(printable, titles(summary))), _as_text(_count_table(summary))]
    if summary['sets']:
        parts.append(_as_text(set_table(summary)))
    sizes = summary['sizes']
    if sizes and sizes['by_class']:
        parts.append(f'{SIZES_TITLE}:\n{_as_text(size_table(sizes))}')
    if anchors:
        parts.append(f'Anchors of {describe_setting(anchors)}:\n{_as_text(outcome_table(anchors))}')
        if anchors['suggestion']:
            parts.append('For the suggested anchors, put this in a config that inherits that one:')
            parts.append(anchors['suggestion']['config'])
    parts += [f'{finding.severity.value}: {finding.describe()}' for finding in findings]
    parts.append(f'Training {"can" if summary["can_train"] else "cannot"} go ahead.')
    return '\n\n'.join(parts)


def titles(summary: dict) -> list[str]:
    """The path and format of the data, or of each of its sets."""
    lines = []
    for number, part in enumerate(summary['sets'], 1):
        origin = ', model-labelled' if part['model_labelled'] else ''
        lines.append(f'set {number}: {part["path"]} ({part["format"].upper()}{origin})')
    return lines or [f'{summary["path"]} ({summary["format"].upper()})']


def set_table(summary: dict) -> list[list[str]]:
    """Rows of text that show which set labels which class, with a column for each set."""
    sets = summary['sets']
    rows = [['', *(f'set {number}' for number in range(1, len(sets) + 1))]]
    for split in summary['splits']:
        rows.append([f'{split} images', *(f'{one["images"].get(split, 0):,}' for one in sets)])
    rows.append(['training boxes', *[''] * len(sets)])
    for name in summary['classes']:
        counts = (one['training_boxes'].get(name) for one in sets)
        rows.append([f'  {name}', *('unlabelled' if n is None else f'{n:,}' for n in counts)])
    return rows


def size_table(sizes: dict) -> list[list[str]]:
    """Rows of text for the 'sizes' entry of `Checkup.as_dict`: a heading, then one for a class."""
    counts = ('main_view', 'extra_views', 'too_small', 'too_large')
    rows = [['', *(key.replace('_', ' ') for key in counts), 'median px', 'range px']]
    for name, shown in sizes['by_class'].items():
        lengths = f'{shown["median"]:.0f}', f'{shown["shortest"]:.0f} to {shown["longest"]:.0f}'
        rows.append([f'  {name}', *(f'{shown[key]:,}' for key in counts), *lengths])
    return rows


def describe_setting(anchors: dict) -> str:
    """For the 'anchors' entry of `Checkup.as_dict`."""
    return (
        f'{anchors["config"]} at {anchors["input_size"]}, on {anchors["boxes"]:,} boxes in '
        f'{anchors["images"]:,} images of {anchors["split"]}'
    )


def outcome_table(anchors: dict) -> list[list[str]]:
    """Rows of text: a heading, then one measure a row, with the suggestion in a third column."""
    iou = anchors['positive_iou']
    reaches = {'matched': 'Boxes with an anchor, at any IoU'}
    if iou is not None:
        reaches['matched'] = f'Boxes with an anchor at IoU {iou:g} or more'
        reaches['fallback'] = 'Boxes with only a fallback claim'
    reaches['none'] = 'Boxes with no anchor'
    columns = [
        ['', *reaches.values(), 'Anchors, object : ignore : background', 'Implied prior_prob']
    ]
    for heading, outcome in (('now', anchors), ('suggested', anchors['suggestion'])):
        if outcome:
            shares = [f'{outcome["coverage"][reach]:.1%}' for reach in reaches]
            prior = f'{outcome["implied_prior"]:.2g}'
            columns.append([heading, *shares, _ratio(outcome['states']), prior])
    return [list(row) for row in zip(*columns)]


def _ratio(states: dict[str, int]) -> str:
    unit = max(states['object'], 1)
    ignore, background = states['ignore'] / unit, states['background'] / unit
    return f'{min(states["object"], 1)} : {ignore:,.1f} : {background:,.0f}'


def _count_table(summary: dict) -> list[list[str]]:
    splits = summary['splits']
    rows = [['', *splits]]
    for key in ('images', 'boxes', 'dropped'):
        rows.append([key, *(f'{split[key]:,}' for split in splits.values())])
    rows.append(['boxes by class', *[''] * len(splits)])
    for name in summary['classes']:
        rows.append([f'  {name}', *(f'{split["by_class"][name]:,}' for split in splits.values())])
    return rows


def _as_text(rows: list[list[str]]) -> str:
    """Plain columns, which no terminal width cuts short."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows)]
    lines = []
    for name, *cells in rows:
        numbers = ''.join(cell.rjust(width + 3) for cell, width in zip(cells, widths[1:]))
        lines.append(f'{name}{" " * (widths[0] - cell_len(name))}{numbers}'.rstrip())
    return '\n'.join(lines)
