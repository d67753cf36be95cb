"""Compare configs by size, speed, memory and AP, or train a sweep over settings and seeds."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import torch
from mmengine import DictAction
from mmengine.logging import MMLogger

from retina_plugin.cli.options import data_options, positive_int
from retina_plugin.cli.run_options import add_data_flags
from retina_plugin.compat.device import describe_device, use_device
from retina_plugin.compat.safe_load import load_checkpoint
from retina_plugin.errors import UserError
from retina_plugin.experiments import costs, runs, table, variants
from retina_plugin.files import Outputs, atomic_write, write_json
from retina_plugin.modelfile.file import trained_image_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        'configs', nargs='+', metavar='CONFIG', help='paths, shipped names or mmdet::folder/file.py'
    )
    add('--checkpoints', nargs='+', metavar='FILE', help='a path or URL for each config, or -')
    add_data_flags(parser)
    add('--split', help='the split to score checkpoints on (default: test, else val)')
    add('--train', action='store_true', help='train each row, and report validation AP')
    add('--seeds', nargs='+', type=int, default=[0], metavar='N', help='default: 0')
    add('--sweep', metavar='CONFIG', help="use this config's `sweep` for the rows")
    pairs: dict = dict(nargs='+', action=DictAction, default=None)
    add('--grid', metavar='KEY=A,B', help='a row for each combination of values', **pairs)
    add('--cfg-options', metavar='KEY=VALUE', help='settings for every row', **pairs)
    for flag in ('--epochs', '--batch-size', '--image-size'):
        add(flag, type=positive_int, metavar='N', help='as for `retina train`')
    add('--device', help='as for `retina train`')
    add('--repeats', type=positive_int, default=5, metavar='N', help='timed steps (default: 5)')
    add('--no-costs', action='store_true', help='skip size, speed and memory')
    add('--work-dir', type=Path, default=Path('work_dirs/benchmark'), metavar='DIR')


def _rows_to_make(args: argparse.Namespace) -> list[tuple[variants.Variant, str | None]]:
    checkpoints = args.checkpoints or ['-'] * len(args.configs)
    if len(checkpoints) != len(args.configs):
        raise UserError(
            '--checkpoints needs one file for each config. Write - where there is none.'
        )
    if args.checkpoints and args.train:
        raise UserError('Give --train or --checkpoints, not both.')
    setup = variants.Setup(
        data=args.data,
        data_options=data_options(args),
        split=args.split,
        epochs=args.epochs,
        batch_size=args.batch_size,
        overrides=args.cfg_options or {},
        device=args.device,
    )
    sweep = variants.read_sweep(args.sweep) if args.sweep else None
    rows: list[tuple[variants.Variant, str | None]] = []
    for config, given in zip(args.configs, checkpoints):
        checkpoint, size = None if given == '-' else given, args.image_size
        if checkpoint and not size:
            size = trained_image_size(load_checkpoint(checkpoint))
        for variant in variants.expand(
            config, replace(setup, image_size=size), sweep, args.grid or {}
        ):
            if any(variant.name == earlier.name for earlier, _ in rows):
                variant = replace(variant, name=f'{variant.name} ({checkpoint or config})')
            rows.append((variant, checkpoint))
    return rows


def run(args: argparse.Namespace) -> None:
    MMLogger.get_current_instance().setLevel('WARNING')
    wanted, names = _rows_to_make(args), ['benchmark.json', 'benchmark.md']
    inputs = [*args.configs, *(args.checkpoints or ()), *(args.data or ())]
    earlier = all((args.work_dir / name).exists() for name in names)
    outputs = Outputs(args.work_dir, 'benchmark', names, inputs=inputs, earlier=earlier)
    with use_device(args.device), outputs:
        _compare(wanted, args)


def _compare(wanted: list[tuple[variants.Variant, str | None]], args: argparse.Namespace) -> None:
    rows = []
    for number, (variant, checkpoint) in enumerate(wanted, start=1):
        print(f'[{number}/{len(wanted)}] {variant.name}', file=sys.stderr)
        outcomes = []
        if args.train:
            seeds = dict.fromkeys(args.seeds)
            outcomes = [runs.train(variant, seed, args.work_dir) for seed in seeds]
        elif checkpoint and args.data:
            outcomes = [runs.score(variant, checkpoint, args.work_dir)]
        cost = None if args.no_costs else costs.measure(variant.cfg, checkpoint, args.repeats)
        rows.append(table.make_row(variant.name, cost, outcomes))

    device = describe_device()
    text = f'{table.markdown(rows)}\nOn {device}, with torch {torch.__version__}.\n'
    write_json(args.work_dir / 'benchmark.json', {'device': device, 'rows': rows})
    with atomic_write(args.work_dir / 'benchmark.md') as file:
        file.write(text.encode())
    print(text, end='')
