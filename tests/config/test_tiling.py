"""Small objects don't vanish by default."""

import pytest
from helpers.datasets import csv_text, found, write
from helpers.scenes import scene

import retina_plugin as rp
from retina_plugin.commands.records.train import Train
from retina_plugin.commands.train import settle
from retina_plugin.config.input import input_of


def survey(folder, width=3200, side=40, images=3):
    """Strips of this width, each with five squares of this side."""
    boxes = [('tree', x, 10, x + side, 10 + side) for x in range(0, width // 2, width // 10)]
    write(folder / 'boxes.csv', csv_text(dict.fromkeys(map(str, range(images)), boxes)))
    for number in range(images):
        scene(number)[0].resize((width, 20 + side)).save(folder / f'{number}.jpg')
    return folder


def settled(*config, **options):
    cfg, said = settle(Train(*config, **options), None)
    return input_of(cfg).tile, ' '.join(said)


@pytest.mark.parametrize(
    ('config', 'shape', 'tile'),
    [
        (None, {}, 320),  # 8 px would be left.
        (None, dict(width=6400, side=100), 416),
        (None, dict(width=1280), None),
        (None, dict(width=800, side=8), None),  # Tiles would hardly show more.
        (None, dict(width=1280, images=1), 320),  # It is split by area.
        ('retinanet_r50_fpn_focal', dict(width=6400), 800),
        ('retinanet_r18_fpn_focal_small', dict(width=640, side=8), None),  # As large as COCO's.
    ],
)
def test_tiles_are_chosen_where_objects_would_vanish(tmp_path, config, shape, tile):
    chosen, said = settled(config, data=survey(tmp_path, **shape))
    assert chosen == tile and ('So training uses tiles' in said) == bool(tile)


@pytest.mark.parametrize(
    ('config', 'options', 'tile'),
    [
        (None, dict(tile=96), 96),
        (None, dict(image_size=640), None),
        (None, dict(cfg_options={'auto_tile': False}), None),
        (None, dict(cfg_options={'test_dataloader.dataset.pipeline.1.scale': (800, 800)}), None),
        ('mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py', {}, None),  # It can't be tiled.
    ],
)
def test_a_size_that_is_settled_stays_with_advice(tmp_path, config, options, tile):
    chosen, said = settled(config, data=survey(tmp_path), **options)
    assert chosen == tile and ('Train with --tile' in said) == (not tile)


def test_check_says_what_training_will_do(tmp_path):
    checkup = rp.check(survey(tmp_path))
    assert 'leaves 7.2 px. So training uses tiles of 320' in found(checkup.findings, 'chosen_tile')
    assert checkup.reading.tile == 320 and not found(checkup.findings, 'shrunken_box')
    # The window grows with the size: 320 x 640 / 576, up to a multiple of 32.
    advice = found(rp.check(tmp_path, image_size=640).findings, 'shrunken_box')
    assert '40 px across' in advice and 'leaves 8.0 px. Train with --tile 384' in advice
    assert not found(rp.check(tmp_path, tile=640).findings, 'shrunken_box')
    assert rp.check(survey(tmp_path / 'one', 1280, images=1)).can_train


def test_a_resumed_or_fine_tuned_run_keeps_what_it_had(tiny_config, tmp_path):
    small, large = survey(tmp_path / 'small', 700, 20), survey(tmp_path / 'large', 200, 90)
    for name, then, now, tile in (('tiled', small, large, 256), ('whole', large, small, None)):
        run = rp.train(tiny_config, data=then, work_dir=tmp_path / name, epochs=1)
        assert rp.Detector(run.model).input.tile == tile
        for how in (dict(resume=True), dict(load_from=run.model)):
            assert settled(tiny_config, data=now, work_dir=run.work_dir, **how)[0] == tile
    assert settled(tiny_config, data=small, work_dir=tmp_path / 'new', resume=True)[0] == 256
