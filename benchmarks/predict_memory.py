"""Memory of `retina predict` over many images, a long video and one huge image. Linux only.

python benchmarks/predict_memory.py many --images 100000 --no-pictures
python benchmarks/predict_memory.py video --frames 10000
python benchmarks/predict_memory.py huge --side 20000
python benchmarks/predict_memory.py tiff --side 30000    # trains on it too

The model is tiny and untrained, so that what is measured is everything around it. For `many` and
`video` its network is not even run: a stand-in gives ten boxes.
"""

import argparse
import array
import itertools
import multiprocessing
import os
import resource
import tempfile
from pathlib import Path

import cv2
import numpy as np
import psutil
import tifffile
from mmengine import DefaultScope
from mmengine.registry import MODELS
from PIL import Image

from retina_plugin import Detector, train
from retina_plugin.commands.cli import main as retina
from retina_plugin.config.catalog import load_config
from retina_plugin.config.resizing import apply_image_size
from retina_plugin.modelfile.file import ModelFile, portable_config, save_model
from retina_plugin.runtime.boxes import Boxes
from retina_plugin.toolkit.predict.torch_network import TorchNetwork
from retina_plugin.toolkit.video.files import Frame, video_writer

MIB = 1 << 20
TINY = {
    'model.backbone.base_channels': 4,
    'model.neck': dict(in_channels=[4, 8, 16, 32], out_channels=4),
    'model.bbox_head': dict(in_channels=4, feat_channels=4, stacked_convs=1, num_classes=2),
    'model.test_cfg': dict(max_per_img=10, nms_pre=20),
}


def save_tiny_model(path):
    cfg = load_config('retinanet_r18_fpn_focal_small')
    cfg.merge_from_dict(TINY)
    apply_image_size(cfg, 64)
    with DefaultScope.overwrite_default_scope('mmdet'):
        weights = MODELS.build(cfg.model).state_dict()
    save_model(path, ModelFile(weights, ['cat', 'dog'], portable_config(cfg)))


def save_image(path, side):
    patches = np.random.default_rng(0).integers(0, 255, (40, 40, 3), dtype=np.uint8)
    cv2.imwrite(str(path), cv2.resize(patches, (side, side), interpolation=cv2.INTER_NEAREST))


def ten_boxes(network, images, decoding):
    boxes = np.float32([[6 * place, 0, 6 * place + 5, 20] for place in range(10)])
    found = Boxes(boxes, np.linspace(0.9, 0.1, 10, dtype=np.float32), np.arange(10) % 2)
    return [found] * len(images)


def watched_predict(folder, *flags):
    """Run the command, and give the process's MiB at each batch: in all, and without libraries."""
    process = psutil.Process()
    network = TorchNetwork.__call__
    seen = array.array('f')

    def watched(*args):
        memory = process.memory_info()
        # The system may drop libraries' pages at any time, which would hide growth in the total.
        seen.extend([memory.rss / MIB, (memory.rss - memory.shared) / MIB])
        return network(*args)

    TorchNetwork.__call__ = watched
    inputs = [str(folder / name) for name in ('model.pth', 'images')]
    assert retina(['predict', *inputs, '--out', str(folder / 'out'), '--threshold=0', *flags]) == 0
    return np.reshape(seen, (-1, 2))


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def many(folder, count, flags):
    for number in range(count):
        path = folder / 'images' / f'{number}.jpg'
        if number % 1000 == 0:  # A file can have only so many links.
            save_image(path, 128)
            original = path
        else:
            os.link(original, path)
    report(watched_predict(folder, '--counts', *flags), count, 'images')


def video(folder, count, flags):
    rng = np.random.default_rng(0)
    with video_writer(folder / 'images' / 'a.mp4', (128, 96)) as write:
        for number in range(count):
            patches = Image.fromarray(rng.integers(0, 255, (6, 8, 3), dtype=np.uint8))
            write(patches, Frame(number, number / 25, 1 / 25))
    report(watched_predict(folder, '--csv', '--counts', *flags), count, 'frames')


def report(seen, count, what):
    for share in (0.01, 0.1, 0.5, 1):
        total, own = seen[int(share * (len(seen) - 1))]
        print(f'after {share * count:,.0f} {what}: {total:.0f} MiB, {own:.0f} without libraries')
    print(f'peak, with the tables at the end: {peak():.0f} MiB')


def huge(folder, side):
    # In a process of its own, so that drawing it is no part of this one's peak.
    writer = multiprocessing.Process(target=save_image, args=(folder / 'images' / 'a.jpg', side))
    writer.start()
    writer.join()
    next(Detector(folder / 'model.pth').stream([np.zeros((64, 64, 3), np.uint8)]))
    before = psutil.Process().memory_info().rss / MIB
    seen = watched_predict(folder, '--tile', '640')[:, 0]
    print(f'the pixels: {3 * side * side / MIB:.0f} MiB; Python and the model: {before:.0f} MiB')
    print(f'while tiling: {min(seen):.0f} to {max(seen):.0f} MiB; peak: {peak():.0f} MiB')


def tiff(folder, side):
    """One epoch by tiles, with its validation, and then `predict`."""
    image, grey = folder / 'images' / 'a.tif', np.full((512, 512, 3), 90, np.uint8)
    cv2.circle(grey, (256, 256), 20, (250, 200, 60), -1)
    tiles = itertools.repeat(grey, (-(-side // 512)) ** 2)
    layout = dict(shape=(side, side, 3), dtype='uint8', tile=(512, 512), compression='zstd')
    tifffile.imwrite(image, tiles, bigtiff=True, photometric='rgb', **layout)
    corners = itertools.product(range(236, side - 40, 512), repeat=2)
    rows = [f'images/a.tif,{x},{y},{x + 40},{y + 40},dot\n' for x, y in corners]
    (folder / 'boxes.csv').write_text(''.join(rows))
    scratch = {'model.backbone.init_cfg': None, 'model.bbox_head.num_classes': 1}
    where = dict(data=folder / 'boxes.csv', work_dir=folder / 'run', cfg_options=TINY | scratch)
    run = train('retinanet_r18_fpn_focal_small', **where, tile=640, epochs=1)
    print(f'the pixels: {3 * side * side / MIB:.0f} MiB; peak after training: {peak():.0f} MiB')
    os.replace(run.model, folder / 'model.pth')
    watched_predict(folder)
    print(f'peak after predicting too: {peak():.0f} MiB')


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('case', choices=('many', 'video', 'huge', 'tiff'))
    parser.add_argument('--images', type=int, default=10_000)
    parser.add_argument('--frames', type=int, default=10_000)
    parser.add_argument('--side', type=int, default=20_000)
    args, flags = parser.parse_known_args()  # The rest are for `retina predict`.
    if args.case in ('many', 'video'):
        TorchNetwork.__call__ = ten_boxes
        TorchNetwork.suppress = lambda network, found, decoding: found
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / 'images').mkdir()
        save_tiny_model(folder / 'model.pth')
        if args.case == 'many':
            many(folder, args.images, flags)
        elif args.case == 'video':
            video(folder, args.frames, flags)
        else:
            dict(huge=huge, tiff=tiff)[args.case](folder, args.side)


if __name__ == '__main__':
    main()
