"""Draw the paper's figures for a trained model and its data."""

import argparse
from pathlib import Path

from mmengine import DefaultScope
from mmengine.device import get_device
from mmengine.logging import MMLogger
from rich.console import Console
from rich.progress import track

from retina_plugin.cli.options import add_data_options, data_options, positive_int
from retina_plugin.config.catalog import load_config
from retina_plugin.experiments import figures, margins
from retina_plugin.files import write_json
from retina_plugin.modelfile.file import load_model, model_from_checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('checkpoint', help='a model.pth, or any checkpoint with --config')
    add('--config', help='the config of a stock checkpoint')
    add('--data', required=True, metavar='PATH', help="a data set, or 'demo'")
    add_data_options(parser)
    add('--split', default='val', help='default: val')
    add('--max-images', type=positive_int, default=500, metavar='N', help='default: 500')
    add('--out', type=Path, default=Path('work_dirs/analysis'), metavar='DIR')


def run(args: argparse.Namespace) -> None:
    MMLogger.get_current_instance().setLevel('WARNING')
    if args.config:
        model = model_from_checkpoint(load_config(args.config), args.checkpoint)
    else:
        model = load_model(args.checkpoint)
    with DefaultScope.overwrite_default_scope('mmdet'):
        source = dict(data_root=args.data, split=args.split, **data_options(args))
        data = margins.labelled_images(model, **source)
        count = min(args.max_images, len(data))
        steps = track(range(count), 'Scoring', console=Console(stderr=True), transient=True)
        found = margins.collect(model, (data[i * len(data) // count] for i in steps), get_device())

    figures.draw_loss_curves(args.out / 'loss_curves.png')
    hardest = figures.draw_cumulative_loss(found['trained'], args.out / 'cumulative_loss.png')
    shares = figures.draw_initial_shares(found, args.out / 'initial_shares.png')
    summary = {'images': count, 'loss_in_hardest': hardest, 'initial_object_share': shares}
    write_json(args.out / 'analysis.json', summary)
    print(f'Drew three figures from {count} of {len(data)} {args.split} images, in {args.out}')
