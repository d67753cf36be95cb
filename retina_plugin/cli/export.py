"""Write a model as one ONNX graph, checked against PyTorch."""

import argparse

from retina_plugin.cli.options import positive_int
from retina_plugin.export.writing import export_onnx


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('checkpoint', help='a model.pth, or with --config any RetinaNet checkpoint')
    add('--out', required=True, metavar='FILE.onnx', help='the file to write')
    add('--config', help='the config of a checkpoint that holds none')
    add('--no-nms', action='store_true', help='give the candidates, for a runtime with its own NMS')
    add('--class-agnostic', action='store_true', help='let a box suppress other classes too')
    add('--max-detections', type=positive_int, metavar='N', help='the cap for an image')


def run(args: argparse.Namespace) -> None:
    agreement = export_onnx(
        args.checkpoint,
        args.out,
        config=args.config,
        nms=not args.no_nms,
        class_agnostic=args.class_agnostic,
        max_detections=args.max_detections,
    )
    print(
        f'ONNX Runtime agrees with PyTorch on {agreement.boxes:,} boxes, to '
        f'{agreement.pixels:.1g} pixels and {agreement.score:.1g} in score.\nWrote {args.out}'
    )
