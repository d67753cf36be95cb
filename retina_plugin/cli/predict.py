"""Find objects in images, and save the boxes and drawn pictures."""

import argparse
import shlex
import sys
from pathlib import Path

from tqdm import tqdm

from retina_plugin.cli.options import positive_int
from retina_plugin.data.demo import DEMOS, demo_folder
from retina_plugin.predict import batch_job
from retina_plugin.predict.detector import Detector, Threshold
from retina_plugin.predict.drawing import Painter
from retina_plugin.predict.inputs import find_inputs

SOME_SKIPPED = 3  # The exit status when the outputs lack an image that could not be read.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('checkpoint', help='a model.pth or an .onnx file, or with --config any checkpoint')
    add('inputs', nargs='+', metavar='INPUT', help="image files, folders or globs, or 'demo'")
    add('--out', required=True, type=Path, metavar='DIR', help='where the outputs go')
    add('--config', help='the config of a checkpoint that holds none')
    add('--device', help='cpu, cuda, cuda:1, ... (default: the GPU if there is one)')
    add('--batch-size', type=positive_int, default=4, metavar='N', help='(default: 4)')

    add = parser.add_argument_group('which boxes to keep').add_argument
    add(
        '--threshold',
        '--score-thr',
        type=_threshold,
        metavar='SCORE',
        help="the lowest score, or 'all' (default: each class's best on the validation data)",
    )
    add(
        '--class-threshold',
        type=_class_threshold,
        action='append',
        default=[],
        metavar='CLASS=SCORE',
        help="one class's lowest score; may be repeated",
    )
    add('--max-detections', type=positive_int, metavar='N', help='the cap for an image or a tile')
    add(
        '--nms-iou',
        type=float,
        metavar='IOU',
        help="how far two boxes of a class may overlap (default: the model's)",
    )
    add(
        '--multi-label',
        action='store_true',
        help='give an object a box for each class that passes its threshold',
    )
    add('--class-agnostic', action='store_true', help='let a box suppress other classes too')
    add('--soft-nms', action='store_true', help='lower the scores of overlapping boxes')

    add = parser.add_argument_group('large images').add_argument
    add('--tile', type=positive_int, metavar='SIZE', help='look at squares of SIZE pixels')
    add('--overlap', type=positive_int, metavar='PIXELS', help='between tiles (default: SIZE / 4)')

    add = parser.add_argument_group('outputs').add_argument
    add('--csv', action='store_true', help=f'also write {batch_job.CSV_FILE}')
    add('--coco', action='store_true', help=f'also write {batch_job.COCO_FILE}, for --data')
    add('--no-pictures', action='store_true', help='draw nothing')
    add('--font', metavar='FILE', help='a .ttf or .otf font for the labels')


def _demo_or(given: str) -> str:
    """The name of a demo data set stands for its validation images, unless it is a real path."""
    is_demo = given in DEMOS and not Path(given).exists()
    return str(demo_folder(DEMOS[given]) / 'val') if is_demo else given


def run(args: argparse.Namespace) -> int:
    drawn = args.out / batch_job.DRAWN
    inputs = find_inputs([_demo_or(given) for given in args.inputs], drawn)
    detector = Detector(
        args.checkpoint,
        config=args.config,
        device=args.device,
        threshold=args.threshold,
        class_thresholds=dict(args.class_threshold),
        max_detections=args.max_detections,
        class_agnostic=args.class_agnostic,
        nms_iou=args.nms_iou,
        multi_label=args.multi_label,
        soft_nms=args.soft_nms,
        tile=args.tile,
        overlap=args.overlap,
        batch_size=args.batch_size,
    )
    painter = None if args.no_pictures else Painter(detector.classes, args.font)
    if painter and painter.unwritable:
        _warn(
            f'No font here can write {painter.unwritable[:5]}, so the pictures give the '
            'category_id instead. Choose one with --font.'
        )
    summary = batch_job.predict_files(
        detector,
        inputs,
        args.out,
        painter=painter,
        csv=args.csv,
        coco=args.coco,
        on_skip=lambda error: _warn(f'Skipped: {error}'),
    )
    _report(summary, detector)
    print(f'Boxes: {args.out / batch_job.JSON_FILE}')
    if args.csv:
        print(f'Table: {args.out / batch_job.CSV_FILE}')
    if args.coco:
        print(f'Data set: --data {shlex.quote(str(args.out / batch_job.COCO_FILE))}')
    if painter:
        print(f'Pictures: {drawn}')
    if summary.skipped:
        _warn(f'{summary.skipped:,} of {len(inputs):,} images could not be read and were skipped.')
    return SOME_SKIPPED if summary.skipped else 0


def _report(summary: batch_job.Summary, detector: Detector) -> None:
    print(f'Images: {summary.images:,}. Detections: {summary.detections.total():,}.')
    for name, count in summary.detections.most_common(20):
        print(f'{count:9,}  {name} (score {detector.thresholds[name]:.2f} or more)')
    if not summary.detections:
        print('Nothing scored above its threshold. `--threshold all` shows weaker detections.')
    if summary.capped:
        _warn(
            f'The cap of {detector.max_detections} detections may have cut off confident ones in '
            f'{len(summary.capped):,} of the images, such as {summary.capped[0]}. Raise '
            '--max-detections, or use a smaller --tile.'
        )


def _warn(text: str) -> None:
    tqdm.write(f'warning: {text}', file=sys.stderr)  # Keeps the progress bar whole.


def _threshold(text: str) -> Threshold:
    return 'all' if text == 'all' else _score(text)


def _class_threshold(text: str) -> tuple[str, float]:
    name, equals, score = text.rpartition('=')
    if not equals:
        raise argparse.ArgumentTypeError(f'{text!r} is not CLASS=SCORE')
    return name.strip(), _score(score)


def _score(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f'{text!r} is not a score such as 0.5') from None
