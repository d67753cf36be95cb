import gc
import tracemalloc

import numpy as np
import pytest
from helpers.datasets import csv_text, write, write_image
from PIL import Image

from retina_plugin.data.samples import tiled, windows
from retina_plugin.data.samples.dataset import RetinaDataset
from retina_plugin.runtime.images import photos
from retina_plugin.runtime.images.raster import open_raster

TILE = 64
STEPS = [
    dict(type='LoadOrientedImage'),
    dict(type='LoadAnnotations'),
    dict(type='PackDetInputs', meta_keys=('window', 'img_path')),
]


def dataset_of(folder, scene, size=(200, 150), suffix='.png', **options):
    for stem in scene:
        write_image(folder / f'{stem}{suffix}', size)
    write(folder / 'boxes.csv', csv_text(scene).replace('.jpg', suffix))
    return tiled.TiledDataset(RetinaDataset(folder, 'all', pipeline=STEPS), TILE, **options)


@pytest.mark.parametrize(('size', 'count'), [((200, 150), 12), ((65, 300), 12), ((40, 64), 1)])
def test_an_epoch_shows_every_pixel_at_its_own_resolution(tmp_path, size, count):
    dataset = dataset_of(tmp_path, {'a': [('cat', 2, 2, 20, 20)]}, size)
    image, seen = open_raster(tmp_path / 'a.png')[:, :], np.zeros(size[::-1], int)
    np.random.seed(0)
    for index in range(len(dataset)):
        item = dataset[index]
        x1, y1, x2, y2 = item['data_samples'].window
        np.testing.assert_array_equal(item['inputs'].permute(1, 2, 0).flip(2), image[y1:y2, x1:x2])
        seen[y1:y2, x1:x2] += 1
    assert seen.min() >= 1 and len(dataset) == count
    assert sorted(path.name for path in tmp_path.iterdir()) == ['a.png', 'boxes.csv']


def test_a_sliver_is_ignored_and_most_of_a_box_is_an_object():
    given = [[110, 110, 130, 130], [90, 110, 130, 130], [160, 110, 200, 130], [0, 0, 50, 50]]
    instances = [dict(bbox=box, ignore_flag=0) for box in given]
    shown = windows.instances_in((100, 100, 164, 164), instances, np.array(given, float))
    assert [(one['bbox'], one['ignore_flag']) for one in shown] == [
        ([10, 10, 30, 30], 0),
        ([0, 10, 30, 30], 0),
        ([60, 10, 64, 30], 1),
    ]


def test_one_image_is_split_by_area_with_no_overlap(tmp_path):
    scene = {'a': [('cat', x, 20, x + 10, 40) for x in range(0, 400, 20)]}
    given = dict(size=(400, 64), images=[str(tmp_path / 'a.png')])
    train, val = (dataset_of(tmp_path, scene, part=part, **given) for part in ('train', 'val'))
    line = 315  # Between the 16th box of 20 and the 17th.
    for _ in range(5):
        assert max(train.get_data_info(at)['window'][2] for at in range(len(train))) == line
        assert min(val.get_data_info(at)['window'][0] for at in range(len(val))) == line


def test_a_jpeg_is_decoded_once_an_epoch_though_not_all_fit(tmp_path, monkeypatch):
    scene = dict.fromkeys('abcde', [('cat', 2, 2, 20, 20)])
    monkeypatch.setattr(tiled, 'HELD_BYTES', 2 * 3 * 200 * 150)
    dataset = dataset_of(tmp_path, scene, suffix='.jpg')
    order = list(tiled.TileSampler(dataset, seed=0))
    assert sorted(order) == list(range(len(dataset))) != order
    decoded, decode = [], photos.Photo.samples
    monkeypatch.setattr(
        photos.Photo,
        'samples',
        lambda self, turn: decoded.append(self.path) or decode(self, turn),
    )
    for index in order:
        dataset[index]
    assert len(decoded) == len(set(decoded)) == 5


@pytest.mark.parametrize(
    'options',
    [
        dict(format='PNG'),
        dict(tiffinfo={274: 3}),
        dict(compression='tiff_lzw', strip_size=1 << 30),
        dict(compression='tiff_lzw'),
    ],
    ids=['a PNG by content', 'turned', 'one strip', 'strips'],
)
def test_the_budget_holds_whatever_a_palette_tif_keeps_decoded(tmp_path, monkeypatch, options):
    scene, size = dict.fromkeys('abcd', [('cat', 2, 2, 20, 20)]), (600, 1000)
    monkeypatch.setattr(tiled, 'HELD_BYTES', budget := 2_000_000)  # One image's pixels are 1.8 MB.
    for stem in scene:
        Image.new('P', size).save(tmp_path / f'{stem}.tif', **options)
    write(tmp_path / 'boxes.csv', csv_text(scene).replace('.jpg', '.tif'))
    dataset = tiled.TiledDataset(RetinaDataset(tmp_path, 'all', pipeline=STEPS), TILE)
    tracemalloc.start()
    for index in range(0, len(dataset), len(dataset) // 4):
        dataset[index]
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < budget


def test_a_box_cut_twice_is_judged_by_the_share_of_all_of_it(tmp_path):
    write_image(tmp_path / 'a.png', (200, 64))
    write(tmp_path / 'boxes.csv', csv_text({'a': [('cat', 50, 0, 150, 64)]}).replace('jpg', 'png'))
    view = dict(type='RandomView', scale=None, crop_size=48, augment='none', on_object=0)
    steps = [*STEPS[:2], view, STEPS[2]]
    dataset = tiled.TiledDataset(RetinaDataset(tmp_path, 'all', pipeline=steps), TILE)
    np.random.seed(0)
    samples = [dataset[index % len(dataset)]['data_samples'] for index in range(80)]
    objects, slivers = (
        np.concatenate([getattr(one, name).bboxes.areas.numpy() for one in samples]) / (100 * 64)
        for name in ('gt_instances', 'ignored_instances')
    )
    assert objects.min() >= 0.3 > slivers.max()


def test_a_window_looks_only_at_its_own_boxes(tmp_path, monkeypatch):
    corners = [(x, y) for x in range(0, 600, 20) for y in range(0, 600, 20)]
    scene = {'a': [('cat', x, y, x + 10, y + 10) for x, y in corners]}
    dataset, clipped, clip = dataset_of(tmp_path, scene, (600, 600)), [], windows.visible
    monkeypatch.setattr(
        windows, 'visible', lambda boxes, window: clipped.append(len(boxes)) or clip(boxes, window)
    )
    tiled.TileSampler(dataset, seed=0)
    for index in range(len(dataset)):
        sample = dataset[index]['data_samples']
        x1, y1, x2, y2 = sample.window
        expected = sum(x1 - 10 < x < x2 and y1 - 10 < y < y2 for x, y in corners)
        assert len(sample.gt_instances) + len(sample.ignored_instances) == expected
    assert max(clipped) <= 16
