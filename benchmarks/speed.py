"""Time ours beside stock MMDetection and torchvision, on whichever device is there.

Contenders take turns, so that a busy moment hits them alike. Three untimed turns come first: two
build the optimiser's state and record a replayed step, and one measures peak tensor memory.
`retina doctor` checks that the fast paths are right on this device.
"""

import argparse
import gc
import statistics
from functools import partial

import speed_cases as cases
import torch
from mmengine.logging import MMLogger
from mmengine.registry import init_default_scope

from retina_plugin.benchmarking.costs import seconds
from retina_plugin.benchmarking.memory import peak_bytes


def all_cases(args):
    size = tuple(args.size)
    loss, assigner = partial(cases.loss, size), partial(cases.assigner, size)
    found = {
        'loss': loss,
        'loss-70-boxes': partial(loss, boxes=70, peers=False),
        'loss-1-image': partial(loss, images=1, peers=False),
        'loss-1-image-800-classes': partial(loss, images=1, classes=800, peers=False),
        'assigner-100': partial(assigner, 100),
        'assigner-1000': partial(assigner, 1000),
        'assigner-3000': partial(assigner, 3000, with_stock=False),  # Stock needs about 20 GB.
        'assigner-10000': partial(assigner, 10000, with_stock=False),
        'step': partial(cases.step, size, args.amp, args.batch_size),
        'step-300-boxes': partial(
            cases.step, size, args.amp, args.batch_size, boxes=300, peers=False
        ),
    }
    if args.checkpoint and args.image:
        inference = partial(cases.inference, size, args.checkpoint, args.image)
        found['inference'] = partial(inference, crowded=False)
        found['inference-crowded'] = partial(inference, crowded=True)
    else:
        print('Inference is left out: it needs --checkpoint and --image.')
    return found


def compare(name, contenders, repeats):
    for work in [*contenders.values()] * 2:
        work()
    peaks = {who: peak_bytes(work, cases.DEVICE) for who, work in contenders.items()}
    times = {who: [] for who in contenders}
    for _ in range(repeats):
        for who, work in contenders.items():
            times[who].append(1e3 * seconds(work))
    for who, spent in times.items():
        median = statistics.median(spent)
        ratio = f'{statistics.median(times["stock"]) / median:.2f}x' if 'stock' in times else ''
        digits = 0 if median >= 20 else 2
        spread = f'{min(spent):.{digits}f} to {max(spent):.{digits}f}'
        cells = name, who, f'{median:.{digits}f}', spread, ratio, f'{peaks[who] / 1e6:.0f}'
        print(f'| {" | ".join(cells)} |', flush=True)


def profile(work):
    with torch.profiler.profile() as profiler:
        work()
    order = 'self_device_time_total' if cases.DEVICE == 'cuda' else 'self_cpu_time_total'
    print(profiler.key_averages().table(sort_by=order, row_limit=20))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('only', nargs='*', help='case names (default: all)')
    parser.add_argument('--size', type=int, nargs=2, default=(800, 1344), metavar=('H', 'W'))
    parser.add_argument('--batch-size', type=int, default=2, help='images in a step')
    parser.add_argument('--repeats', type=int, default=20 if cases.DEVICE == 'cuda' else 3)
    parser.add_argument('--checkpoint', help='a model.pth trained with retinanet_r50_fpn_focal')
    parser.add_argument('--image', help='a picture of what it was trained on')
    parser.add_argument(
        '--amp', action='store_true', help='mixed precision in every contender step'
    )
    parser.add_argument('--profile', action='store_true', help='list the slowest ops of ours')
    args = parser.parse_args()
    init_default_scope('mmdet')
    MMLogger.get_current_instance().setLevel('ERROR')

    known = all_cases(args)
    if unknown := set(args.only) - set(known):
        parser.error(f'no case {sorted(unknown)}; there are {list(known)}')
    if cases.DEVICE == 'cuda':
        print(f'{torch.cuda.get_device_name()}. With mmcv-lite, stock lacks its fused focal op.')
    print(f'torch {torch.__version__}, {cases.DEVICE}, {torch.get_num_threads()} threads\n')
    print('| case | contender | median ms | range | against stock | extra MB |')
    print('|---|---|---|---|---|---|')
    for name in args.only or known:
        contenders = known[name]()
        compare(name, contenders, args.repeats)
        if args.profile:
            profile(contenders['ours'])
        del contenders
        gc.collect()


if __name__ == '__main__':
    main()
