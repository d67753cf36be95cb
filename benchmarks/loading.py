"""Time and memory to load COCO-sized annotations: stock CocoDataset against RetinaDataset.

    python benchmarks/loading.py

The annotations are made up, with COCO's counts. The images are empty files, as neither side opens
them here. Each load runs in a process of its own, and memory is how far its peak rises.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

IMAGES, BOXES, CLASSES = 118_000, 860_000, [f'class {index}' for index in range(80)]


def write_data(root: Path, share: float, polygon_points: int) -> None:
    rng = np.random.default_rng(0)
    images, boxes = round(IMAGES * share), round(BOXES * share)
    (root / 'train').mkdir()
    for id in range(images):
        (root / 'train' / f'{id:012}.jpg').touch()
    polygon = rng.uniform(0, 480, 2 * polygon_points).round(2).tolist()
    columns = (
        rng.integers(images, size=boxes).tolist(),
        rng.integers(len(CLASSES), size=boxes).tolist(),
        rng.uniform(2, 240, (boxes, 4)).round(2).tolist(),
    )
    content = {
        'images': [
            {'id': id, 'file_name': f'{id:012}.jpg', 'width': 640, 'height': 480}
            for id in range(images)
        ],
        'categories': [{'id': id, 'name': name} for id, name in enumerate(CLASSES)],
        'annotations': [
            dict(id=id, image_id=image, category_id=label, bbox=box, area=900.5, iscrowd=0)
            | ({'segmentation': [polygon]} if polygon else {})
            for id, (image, label, box) in enumerate(zip(*columns))
        ],
    }
    (root / 'train.json').write_text(json.dumps(content))


def load(name: str, root: Path) -> tuple[float, float, int]:
    """Seconds, the rise in peak memory in MiB, and the number of boxes loaded."""
    import retina_plugin  # noqa: F401
    from mmdet.registry import DATASETS  # isort: skip

    def peak() -> float:
        unit = 1 if sys.platform == 'darwin' else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20

    sys.stdout = sys.stderr  # Both sides log, and stdout is for the table.
    keys = dict(data_root=str(root), ann_file='train.json', data_prefix=dict(img='train/'))
    memory, start = peak(), time.perf_counter()
    dataset = DATASETS.build(dict(type=name, metainfo=dict(classes=CLASSES), **keys))
    seconds, rise = time.perf_counter() - start, peak() - memory
    return seconds, rise, sum(len(dataset.get_cat_ids(index)) for index in range(len(dataset)))


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context('spawn')) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--shares', type=float, nargs='+', default=[0.1, 1], help="of COCO's size")
    parser.add_argument(
        '--polygon-points', type=int, default=0, help='give each box a mask, as COCO does'
    )
    args = parser.parse_args()
    print('| boxes | dataset | seconds | peak MiB |\n|---|---|---|---|')
    for share in args.shares:
        with tempfile.TemporaryDirectory() as folder:
            in_new_process(write_data, Path(folder), share, args.polygon_points)
            for name in ('CocoDataset', 'RetinaDataset'):
                seconds, memory, boxes = in_new_process(load, name, Path(folder))
                print(f'| {boxes:,} | {name} | {seconds:.1f} | {memory:,.0f} |', flush=True)


if __name__ == '__main__':
    main()
