"""The time to set up a tiled run on one survey, and on one of ten times the area and objects.

python benchmarks/tile_sampler.py
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import rasterio
from mmengine.registry import init_default_scope

from retina_plugin.data.samples import windows
from retina_plugin.data.samples.dataset import RetinaDataset
from retina_plugin.data.samples.tiled import TiledDataset, TileSampler

TILE, SPACING = 320, 110  # Pixels.


def survey(folder, side):
    """A TIFF with no pixels stored, since none is read, and a grid of boxes."""
    layout = dict(tiled=True, sparse_ok=True, transform=rasterio.Affine.scale(2), dtype='uint8')
    rasterio.open(folder / 'a.tif', 'w', 'GTiff', side, side, 3, **layout).close()
    starts = range(0, side - 40, SPACING)
    rows = (f'a.tif,{x},{y},{x + 40},{y + 40},tree\n' for x in starts for y in starts)
    (folder / 'boxes.csv').write_text(''.join(rows))
    return RetinaDataset(folder, 'all', pipeline=[dict(type='LoadOrientedImage')]), len(starts) ** 2


def clipping_every_box(dataset, count):
    """The peer: seconds to find `count` windows' boxes with no index, going by the first 100."""
    instances = dataset.get_data_info(0)['instances']
    boxes, start = windows.boxes_of(instances), time.process_time()
    for x in range(100):
        windows.instances_in((x, 0, x + TILE, TILE), instances, boxes)
    return (time.process_time() - start) * count / 100


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--side', type=int, default=10_000, help='of the smaller survey, in pixels')
    side = parser.parse_args().side
    init_default_scope('mmdet')
    print('| side | boxes | windows | seconds | ms a window | clipping every box takes |')
    print('|---|---|---|---|---|---|')
    for each in (side, round(side * np.sqrt(10))):
        with tempfile.TemporaryDirectory() as folder:
            dataset, boxes = survey(Path(folder), each)
            start = time.process_time()
            count = len(TileSampler(TiledDataset(dataset, TILE), seed=0))
            took = time.process_time() - start
            ratio = clipping_every_box(dataset, count) / took
        cells = f'{each:,} | {boxes:,} | {count:,} | {took:.1f} | {1000 * took / count:.2f}'
        print(f'| {cells} | {ratio:.1f}x |', flush=True)


if __name__ == '__main__':
    main()
