"""Time the main config beside stock MMDetection's own, on this machine. Linux only.

    python benchmarks/speed.py --photographs aquarium      # every row
    python benchmarks/speed.py loader validation           # some, once the data has been made

docs/speed.md says what each row measures. Nothing is downloaded. The data is made once from any
folder of JPEG photographs and is kept: 15 GB for `start-coco`, and 3 GB for the other rows.
"""

import argparse
import statistics
import sys
from functools import partial
from pathlib import Path

import retina_plugin  # noqa: F401  (MMDetection's models can't be imported without it)

# isort: split
import coco_like
import speed_cases as cases
import speed_commands as commands
import torch
from mmengine.logging import MMLogger
from mmengine.registry import init_default_scope

from retina_plugin.benchmarking.costs import seconds
from retina_plugin.benchmarking.memory import peak_bytes
from retina_plugin.compat.device import describe_device, use_device

HAS_CARD = torch.cuda.is_available()
DEVICE = 'cuda' if HAS_CARD else 'cpu'
FULL_SIZE = (800, 1344)
# The numbers of training and validation images.
EPOCH_SET = (2_400, 100)  # In COCO's proportion.
SMALL_SET = (5_000, 300)
MEDIUM_SET = (20_000, 1_000)
COCO_SET = (118_000, 5_000)
TINY_SET = (8, 4)


def data_folder(args, counts):
    """The data set of that many training and validation images. It is made if it is not there."""
    train_images, val_images = TINY_SET if args.tiny else counts
    folder = args.data_dir.resolve() / f'{train_images}_{val_images}'
    finished = folder / 'finished'
    if not finished.exists():
        if not args.photographs:
            raise SystemExit(f'To make the data in {folder}, give --photographs FOLDER.')
        print(f'Making {train_images:,} images in {folder}', file=sys.stderr)
        coco_like.write_data(folder, args.photographs, train_images, val_images)
        finished.touch()
    return folder


def run_commands(args, counts, hook, model, **settings):
    """Each contender's figure from its own training command."""
    folder = data_folder(args, counts)
    hook = dict(hook, cpu_time=args.cpu_time)
    return {
        name: commands.figure_of(name, folder, hook, model=model, **settings)
        for name in ([args.only] if args.only else commands.CONFIGS)
    }


def print_row(title, figures, unit, more_is_faster=False, notes=None):
    """One line of the table, and one more for each contender besides stock and ours."""

    def cell(name):
        if name not in figures:
            return ''
        digits = 0 if figures[name] >= 100 else 1
        return f'{figures[name]:,.{digits}f} {unit}{notes[name] if notes else ""}'

    def against_stock(name):
        if name not in figures or 'stock' not in figures:
            return ''
        ratio = figures[name] / figures['stock']
        return f'{ratio if more_is_faster else 1 / ratio:.2f}x'

    print(f'| {title} | {cell("stock")} | {cell("ours")} | {against_stock("ours")} |', flush=True)
    for name in figures:
        if name not in ('stock', 'ours'):
            print(f'| The same for {name} | | {cell(name)} | {against_stock(name)} |', flush=True)


def take_turns(args, title, contenders, device):
    """Print the contenders' median times and memory. A busy moment hits them all alike."""
    peaks = {}
    for name, work in contenders.items():
        work()  # It builds the optimiser's state and fills the caches.
        peaks[name] = f', {peak_bytes(work, device) / 1e6:,.0f} MB'
    times = {name: [] for name in contenders}
    for _ in range(args.repeats or (20 if device == 'cuda' else 3)):
        for name, work in contenders.items():
            times[name].append(1e3 * seconds(work))
    medians = {name: statistics.median(spent) for name, spent in times.items()}
    print_row(title, medians, 'ms', notes=peaks)


def print_not_measured(title):
    print(f'| {title} | not measured | not measured | |', flush=True)


def whole_network(args):
    return commands.NARROW if args.tiny else commands.NO_DOWNLOAD


def image_size(args, usual):
    return (64, 96) if args.tiny else tuple(args.size or usual)


def epoch(args):
    title = 'With a card: an epoch with its validation, each as typed'
    if not (HAS_CARD or args.tiny):
        return print_not_measured(title)
    figures = run_commands(args, EPOCH_SET, dict(type='TimeEpoch'), whole_network(args))
    print_row(title, figures, 's')


def gpu_step(args):
    for images in (2, 16):
        title = f'With a card: a step of {images} images in float16'
        if not (HAS_CARD or args.tiny):
            print_not_measured(title)
            continue
        precision = 'float16' if HAS_CARD else 'float32'  # A CPU emulates 16 bits, very slowly.
        size = image_size(args, FULL_SIZE)
        take_turns(args, title, cases.step(size, images, DEVICE, precision, HAS_CARD), DEVICE)


def start(args, counts):
    figures = run_commands(args, counts, dict(type='TimeToFirstStep'), whole_network(args))
    print_row(f'From the command to the first step, on {counts[0]:,} photographs', figures, 's')


def loader(args):
    hook = dict(type='TimeLoader', batches=2 if args.tiny else 300)
    as_stock = dict(batch_size=2, num_workers=2)
    figures = run_commands(args, SMALL_SET, hook, commands.NARROW, train_dataloader=as_stock)
    print_row('The loader, for each core', figures, 'images a second', more_is_faster=True)


def validation(args):
    figures = run_commands(args, SMALL_SET, dict(type='TimeValidation'), commands.NO_BACKBONE)
    print_row(f'Validating {SMALL_SET[1]} images of 80 classes, less the network', figures, 's')


def cpu_step(args):
    size = image_size(args, (384, 640))
    with use_device('cpu'):
        contenders = cases.step(size, 2, 'cpu', 'float32')
        take_turns(args, f'A step on the CPU, at {size[0]} x {size[1]}', contenders, 'cpu')


def loss(args):
    contenders = cases.loss(image_size(args, FULL_SIZE), DEVICE)
    take_turns(args, 'Targets and loss for one image, forward and backward', contenders, DEVICE)


def assigner(args):
    size = image_size(args, FULL_SIZE)
    take_turns(args, 'The assigner, 100 boxes', cases.assigner(size, DEVICE, 100), DEVICE)
    crowd = cases.assigner(size, DEVICE, 10_000, with_stock=False)  # Stock would need 70 GB.
    take_turns(args, 'The assigner, 10,000 boxes', crowd, DEVICE)


ROWS = {
    'epoch': epoch,
    'gpu-step': gpu_step,
    'start': partial(start, counts=MEDIUM_SET),
    'start-coco': partial(start, counts=COCO_SET),
    'loader': loader,
    'validation': validation,
    'cpu-step': cpu_step,
    'loss': loss,
    'assigner': assigner,
}


def parse_args():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add('rows', nargs='*', help=f'some of {", ".join(ROWS)} (default: all)')
    add('--photographs', type=Path, help='a folder with .jpg files, to make the data from')
    add('--data-dir', type=Path, default=Path('work_dirs/speed'), help='where the data is kept')
    add('--size', type=int, nargs=2, metavar=('H', 'W'), help='for the steps, loss and assigner')
    add('--repeats', type=int, help='for the same rows (default: 3 on a CPU, 20 on a card)')
    add('--only', choices=list(commands.CONFIGS), help='run only this training command')
    add('--cpu-time', action='store_true', help='time the commands by CPU time, on a busy machine')
    add('--tiny', action='store_true', help="try the script, a card's rows too: no figure is real")
    args = parser.parse_args()
    if unknown := [row for row in args.rows if row not in ROWS]:
        parser.error(f'There is no row {unknown[0]}. Choose from {", ".join(ROWS)}.')
    return args


def main():
    args = parse_args()
    init_default_scope('mmdet')
    MMLogger.get_current_instance().setLevel('ERROR')
    print(f'On {describe_device()}, with torch {torch.__version__}\n')
    print('| work | stock | ours | against stock |\n|---|---|---|---|')
    for row in args.rows or ROWS:
        ROWS[row](args)


if __name__ == '__main__':
    main()
