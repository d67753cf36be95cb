"""Objects far larger or smaller than the rest are trained on, and `check` says how."""

import numpy as np
import pytest
from helpers.datasets import csv_text, found, write
from mmdet.registry import DATASETS
from mmengine import Config, DefaultScope
from PIL import Image, ImageDraw

import retina_plugin as rp
from retina_plugin.commands.records.train import Train
from retina_plugin.commands.train import build_config
from retina_plugin.config.input import input_of

FAST = 'retinanet_r18_fpn_focal_photo'
WIDE = (2400, 1600)


def drawn(folder, size, usual, odd, odd_name='odd', odd_images=2):
    """Six images with five grey squares of the `usual` side, of which some have a white one too."""
    folder.mkdir(parents=True, exist_ok=True)
    for split, numbers in (('train', range(6)), ('val', [6])):
        rows = {}
        for number in numbers:
            image = Image.new('RGB', size, (10 * number, 0, 0))
            corners = [(number + 100 * place, size[1] - usual - 1) for place in range(5)]
            boxes = [('usual', x, y, x + usual, y + usual) for x, y in corners]
            if number < odd_images or split == 'val':
                boxes.append((odd_name, 20 + number, 20, 20 + number + odd, 20 + odd))
            for _, x1, y1, x2, y2 in boxes:
                colour = 'white' if x2 - x1 == odd else 'grey'
                ImageDraw.Draw(image).rectangle((x1, y1, x2 - 1, y2 - 1), colour)
            image.save(folder / f'{number}.jpg', quality=95)
            rows[number] = boxes
        write(folder / f'{split}.csv', csv_text(rows))
    return folder


def zooms_of(cfg):
    return [view.zoom for view in input_of(cfg).views]


def white_boxes(cfg):
    """The sides of the uncut boxes in an epoch's added samples that lie on a white square."""
    np.random.seed(0)
    with DefaultScope.overwrite_default_scope('mmdet'):
        dataset = DATASETS.build(cfg.train_dataloader.dataset)
    sides = []
    for index in range(len(dataset.dataset), len(dataset))[:12]:
        sample = dataset[index]
        white = sample['inputs'].numpy().min(axis=0) > 200
        for x1, y1, x2, y2 in (
            sample['data_samples'].gt_instances.bboxes.numpy().round().astype(int)
        ):
            if white[y1:y2, x1:x2].mean() > 0.7 and abs((x2 - x1) - (y2 - y1)) <= 1:
                sides.append(x2 - x1)
    return sides


@pytest.mark.parametrize(
    ('config', 'shape', 'options', 'zoom', 'shown'),
    [
        (FAST, (WIDE, 30, 1400), {}, 1 / 8, 175),
        (FAST, (WIDE, 30, 1400, 'usual'), {}, 1 / 8, 175),
        (FAST, (WIDE, 100, 900), dict(tile=256), 1 / 4, 225),
        (FAST, ((640, 640), 40, 560, 'usual'), {}, 1 / 2, 280),
        (FAST, ((640, 640), 40, 560, 'usual'), dict(image_size=1280), 1 / 2, 560),
        (FAST, (WIDE, 400, 8), {}, 7.5, 16),
        (FAST, (WIDE, 400, 7), {}, 7.5, 14),
        (FAST, (WIDE, 400, 20, 'usual'), {}, 3, 16),
        ('retinanet_r18_fpn_focal_small', (WIDE, 400, 10), {}, 10, 16),
    ],
)
def test_training_shows_the_odd_objects_whole(tmp_path, config, shape, options, zoom, shown):
    cfg = build_config(Train(config, data=drawn(tmp_path, *shape), augment='none', **options))
    assert zooms_of(cfg) == [pytest.approx(zoom, rel=0.01)]
    sides = white_boxes(cfg)
    assert len(sides) >= 2 and sides == pytest.approx([shown] * len(sides), abs=1)


@pytest.mark.parametrize(
    ('shape', 'options'),
    [
        (((640, 640), 40, 450, 'usual'), {}),  # The random zoom shows it whole.
        (((640, 640), 40, 560, 'usual', 1), {}),  # One is a stray.
        (((640, 640), 100, 4), {}),  # The file has no more pixels.
        ((WIDE, 400, 2), {}),  # A slip of the mouse.
        ((WIDE, 400, 8), dict(image_size=640)),
        ((WIDE, 400, 8), dict(cfg_options={'auto_tile': False})),
        ((WIDE, 30, 1400), dict(cfg_options={'auto_views': False})),
    ],
)
def test_other_runs_are_left_as_they_are(tmp_path, shape, options):
    cfg = build_config(Train(FAST, data=drawn(tmp_path, *shape), **options))
    assert not zooms_of(cfg) and cfg.train_dataloader.dataset.type != 'ExtraViewsDataset'


def test_check_says_by_class_what_training_will_see(tmp_path):
    data = drawn(tmp_path / 'data', WIDE, 400, 8)
    checkup = rp.check(data, report=tmp_path / 'page')
    summary = checkup.as_dict()
    odd = summary['sizes']['by_class']['odd']
    assert (odd['extra_views'], odd['too_small'], odd['median']) == (2, 0, 16)
    assert summary['sizes']['by_class']['usual']['main_view'] == 30
    assert summary['anchors']['matched_by_class']['odd'] == 1
    assert '8.33 times' in found(checkup.findings, 'extra_view')
    assert 'extra views' in str(checkup) and 'extra views' in checkup.report.read_text()

    whole = rp.check(data, image_size=320)
    assert whole.as_dict()['sizes']['by_class']['odd']['too_small'] == 2
    assert whole.as_dict()['anchors']['matched_by_class']['odd'] == 0
    assert "'odd' has 2 boxes" in found(whole.findings, 'shrunken_box')


def test_check_names_a_box_that_no_window_holds(tmp_path):
    checkup = rp.check(drawn(tmp_path, WIDE, 30, 1400, 'usual', 1))
    summary = checkup.as_dict()
    assert summary['sizes']['by_class']['usual']['too_large'] == 1
    assert summary['anchors']['matched_by_class']['usual'] == 30 / 31
    assert '0.jpg' in found(checkup.findings, 'oversized_box')


def test_views_stay_with_the_model_its_saved_config_and_its_later_runs(tiny_config, tmp_path):
    odd = drawn(tmp_path / 'odd', (700, 300), 200, 20)
    even = drawn(tmp_path / 'even', (700, 300), 200, 190)
    run = rp.train(tiny_config, data=odd, work_dir=tmp_path / 'run', epochs=1)
    (view,) = rp.Detector(run.model).input.views
    assert view.zoom == pytest.approx(16 / (20 * 64 / 700), rel=0.02)

    saved = run.work_dir / tiny_config.name
    again = build_config(Train(saved))
    assert again.train_dataloader.dataset == Config.fromfile(saved).train_dataloader.dataset
    for how in (dict(resume=True), dict(load_from=run.model)):
        later = build_config(Train(tiny_config, data=even, work_dir=run.work_dir, **how))
        assert input_of(later).views == (view,)
