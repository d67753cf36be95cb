import pytest
from helpers.datasets import csv_text, write, write_csv, write_image

from retina_plugin.commands.records.train import Train
from retina_plugin.commands.train import build_config, settle
from retina_plugin.config.sizing import AutoEpochs

RULE = 'auto_epochs = dict(epochs=12, images=48, power=0.5)'


def fitted(tmp_path, text=RULE, **options):
    config = tmp_path / 'config.py'
    config.write_text(f"_base_ = 'retina_plugin::retinanet_r18_fpn_focal.py'\n{text}")
    options = Train(config=str(config), data=str(write_csv(tmp_path / 'data')), **options)
    cfg, choices = settle(options, None)
    return cfg, ' '.join(choices)


def test_more_images_get_more_steps_in_fewer_epochs():
    rule, sizes = AutoEpochs(epochs=20, images=450), (50, 450, 5000, 50_000)
    assert [rule.epochs_for(size) for size in sizes] == [75, 20, 5, 4]


def test_the_schedule_follows_the_length_that_was_chosen(tmp_path):
    cfg, said = fitted(tmp_path)  # A sixteenth of the images, so four times the epochs.
    assert said.startswith('48 epochs were chosen for 3 training images.')
    assert (cfg.train_cfg.max_epochs, cfg.train_cfg.val_interval) == (48, 12)
    assert cfg.param_scheduler[1].milestones == [32, 44]
    assert cfg.default_hooks.checkpoint.interval == 50
    assert cfg.auto_epochs is None


def test_tiles_count_in_place_of_images(tmp_path):
    assert 'for 6 tiles' in fitted(tmp_path, tile=64)[1]  # Two on each 80 x 64 image.


@pytest.mark.parametrize(
    ('text', 'options', 'epochs'),
    [
        (RULE, dict(epochs=12), 12),
        (RULE, dict(cfg_options={'train_cfg.max_epochs': 12}), 12),
        (f'{RULE}\ntrain_cfg = dict(max_epochs=30)', {}, 30),
        ('', {}, 12),
    ],
)
def test_a_length_that_the_user_set_stays(tmp_path, text, options, epochs):
    cfg, said = fitted(tmp_path, text, **options)
    assert cfg.train_cfg.max_epochs == epochs and not said


def photo_config(tmp_path, sides=(40,), **options):
    """For 640 x 480 images that each hold a box with each of these sides."""
    scene = dict.fromkeys('ab', [(f'c{side}', 0, 0, side, min(side, 480)) for side in sides])
    for stem in scene:
        write_image(tmp_path / f'{stem}.jpg', (640, 480))
    write(tmp_path / 'boxes.csv', csv_text(scene))
    return settle(
        Train(config='retinanet_r18_fpn_focal_photo', data=str(tmp_path), **options), None
    )


def test_the_schedule_follows_a_length_set_as_a_config_key(tmp_path):
    cfg, _ = photo_config(tmp_path, cfg_options={'train_cfg.max_epochs': 30})
    assert cfg.train_cfg.max_epochs == cfg.param_scheduler[1].end == 30


@pytest.mark.parametrize(
    ('sides', 'options', 'image', 'window'),
    [
        ((20, 250), {}, 640, 320),
        ((600,), {}, 320, 320),
        ((20, 600), {}, 640, 640),
        ((40, 400), {}, 512, 416),
        ((600,), dict(image_size=960), 960, 960),
    ],
)
def test_large_objects_fit_in_the_window(tmp_path, sides, options, image, window):
    cfg, choices = photo_config(tmp_path, sides, **options)
    view, resize = cfg.train_dataloader.dataset.pipeline[2], cfg.val_dataloader.dataset.pipeline[1]
    assert (max(resize.scale), max(view.scale), view.crop_size) == (image, image, window)
    assert len(choices) == 1 + (max(sides) > 250)


@pytest.mark.parametrize(
    ('options', 'window'),
    [
        ({}, 320),
        (dict(image_size=1280), 640),
        (dict(cfg_options={'model.backbone': dict(window=96)}), 96),
    ],
)
def test_a_transformers_window_is_the_one_it_trains_on(options, window):
    cfg = build_config(Train(config='retinanet_dinov2_fpn_focal', **options))
    assert cfg.model.backbone.window == window


@pytest.mark.parametrize(
    ('setting', 'interval'),
    [
        ({'model.backbone.init_cfg.checkpoint': 'weights/max_epochs_val_interval.pth'}, 50),
        ({'default_hooks.checkpoint.max_keep_ckpts': 2}, 50),
        ({'default_hooks.checkpoint.interval': 1}, 1),
        ({'default_hooks': dict(checkpoint=dict(interval=1))}, 1),
    ],
)
def test_only_its_own_key_keeps_a_setting_from_being_fitted(tmp_path, setting, interval):
    cfg, _ = fitted(tmp_path, cfg_options=setting)
    assert cfg.default_hooks.checkpoint.interval == interval
    assert (cfg.train_cfg.max_epochs, cfg.train_cfg.val_interval) == (48, 12)
