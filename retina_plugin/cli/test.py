"""Score a model on labelled images, and list its mistakes."""

import argparse

from retina_plugin import api
from retina_plugin.cli import run_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('config', nargs='?', help='needed only for a checkpoint that holds no config')
    add('checkpoint', metavar='model', help='a model.pth, a training checkpoint or FILE.onnx')
    run_options.add_run_options(parser)
    add('--split', metavar='NAME', help='default: test if there is one, else val')
    add('--out', metavar='FILE.pkl', help='dump the predictions, as MMDetection does')
    add('--show', action='store_true', help='show the predictions in a window')
    add('--show-dir', metavar='DIR', help='draw them in WORK_DIR/TIME/DIR')
    add('--wait-time', type=float, default=2, help='seconds to show each image')
    add('--tta', action='store_true', help='use test-time augmentation')


def run(args: argparse.Namespace) -> None:
    given = run_options.keywords(args)
    api.evaluate(given.pop('checkpoint'), **given)
