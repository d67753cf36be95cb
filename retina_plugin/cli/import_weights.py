"""Turn a RetinaNet from torchvision, DeepForest or MMDetection into a model.pth."""

import argparse

from retina_plugin.api import import_weights
from retina_plugin.modelfile.foreign.public import URLS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('source', metavar='FILE', help=f'a checkpoint, a URL, or one of: {", ".join(URLS)}')
    add('--out', required=True, metavar='model.pth', help='the file to write')
    add('--classes', metavar='NAMES.txt', help="a line for each output, with its class's name")
    add('--config', help="the network's config, if the file does not show it")


def run(args: argparse.Namespace) -> None:
    print(import_weights(args.source, args.out, classes=args.classes, config=args.config))
