"""Report what is wrong with a data set, and how well a config's anchors fit it."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

from rich.cells import cell_len

from retina_plugin.cli.options import add_data_options, positive_int
from retina_plugin.config.catalog import load_config
from retina_plugin.config.flags import apply_image_size
from retina_plugin.data import Finding, load_data
from retina_plugin.data.findings import printable
from retina_plugin.errors import UserError
from retina_plugin.inspection import Checkup, check_data
from retina_plugin.inspection.report import write_report
from retina_plugin.inspection.wording import describe_setting, outcome_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('data', metavar='DATA', help='a folder, an annotation file, or demo')
    add_data_options(parser)
    parser.add_argument(
        '--config',
        default='retinanet_r50_fpn_focal',
        help='whose anchors, assigner and input size to try (default: %(default)s)',
    )
    parser.add_argument(
        '--image-size', type=positive_int, metavar='N', help='the longer side, as for train'
    )
    parser.add_argument(
        '--sample',
        type=positive_int,
        default=1000,
        metavar='N',
        help='match anchors on at most this many training images (default: %(default)s)',
    )
    parser.add_argument('--json', action='store_true', help='print JSON in place of text')
    parser.add_argument('--report', type=Path, metavar='DIR', help='also write DIR/index.html')


def run(args: argparse.Namespace) -> int:
    try:
        with redirect_stdout(sys.stderr):  # Whatever a config or a library prints is not ours.
            checkup = _check(args)
    except UserError as error:
        if args.json:
            refusal = Finding('refused', None, 1, [str(error)]).as_dict()
            nothing: dict = {'format': args.format, 'classes': [], 'splits': {}, 'anchors': None}
            print(json.dumps({**nothing, 'findings': [refusal], 'can_train': False}, indent=2))
        raise
    if args.json:
        print(json.dumps(checkup.as_dict(), indent=2))
    else:
        _print(checkup)
    if args.report:
        page = write_report(checkup, args.report)
        print(f'Wrote {page}', file=sys.stderr if args.json else sys.stdout)
    return 0 if checkup.can_train else 1


def _check(args: argparse.Namespace) -> Checkup:
    cfg = load_config(args.config)
    if args.image_size:
        apply_image_size(cfg, args.image_size)
    data = load_data(args.data, format=args.format, images=args.images, val_data=args.val_data)
    return check_data(data, cfg, args.config, args.sample)


def _print(checkup: Checkup) -> None:
    summary = checkup.as_dict()
    splits, anchors = summary['splits'], summary['anchors']
    print(f'{printable(summary["path"])} ({summary["format"].upper()})\n')
    rows = [['', *splits]]
    for key in ('images', 'boxes', 'dropped'):
        rows.append([key, *(f'{split[key]:,}' for split in splits.values())])
    rows.append(['boxes by class', *[''] * len(splits)])
    for name in summary['classes']:
        rows.append([f'  {name}', *(f'{split["by_class"][name]:,}' for split in splits.values())])
    _print_table(rows)
    if anchors:
        print(f'\nAnchors of {describe_setting(anchors)}:')
        _print_table(outcome_table(anchors))
        if anchors['suggestion']:
            print('\nFor the suggested anchors, put this in a config that inherits that one:\n')
            print(anchors['suggestion']['config'])
    for finding in checkup.findings:
        print(f'\n{finding.severity.value}: {finding.describe()}')
    print(f'\nTraining {"can" if checkup.can_train else "cannot"} go ahead.')


def _print_table(rows: list[list[str]]) -> None:
    """Plain columns, which no terminal width cuts short."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows)]
    for name, *cells in rows:
        numbers = ''.join(cell.rjust(width + 3) for cell, width in zip(cells, widths[1:]))
        print(f'{name}{" " * (widths[0] - cell_len(name))}{numbers}'.rstrip())
