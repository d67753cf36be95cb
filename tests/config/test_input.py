import pytest
from helpers.datasets import csv_text, write, write_image
from mmengine import Config

from retina_plugin.commands.records.train import Train
from retina_plugin.commands.train import build_config
from retina_plugin.config.input import input_of
from retina_plugin.errors import UserError
from retina_plugin.runtime.images.input import Input
from retina_plugin.runtime.images.resizing import ResizeRule

BOXES = [('tree', x, 10, x + 20, 30) for x in range(10, 280, 55)]


def one_image(folder):
    write_image(folder / 'a.jpg', (300, 120))
    write(folder / 'boxes.csv', csv_text({'a': BOXES}))
    return folder


def saved(cfg, folder):
    cfg.dump(folder / 'saved.py')
    return folder / 'saved.py'


@pytest.mark.parametrize(
    ('options', 'expected'),
    [
        (dict(tile=96, bands='3,2,1'), Input(96, (3, 2, 1))),
        (dict(image_size=320), Input(resize=ResizeRule((320, 320)), size=320)),
    ],
)
def test_a_saved_config_repeats_the_run_with_no_flag(tmp_path, options, expected):
    first = build_config(Train(data=one_image(tmp_path / 'data'), **options))
    again = build_config(Train(saved(first, tmp_path)))
    assert input_of(first) == input_of(again) == expected
    for key in ('model', 'train_dataloader', 'val_dataloader', 'test_dataloader'):
        assert again[key] == first[key]


def test_a_saved_tiled_config_splits_other_data_afresh(tmp_path):
    first = build_config(Train(data=one_image(tmp_path / 'data'), tile=96))
    again = build_config(Train(saved(first, tmp_path), data=one_image(tmp_path / 'other')))
    dataset = again.val_dataloader.dataset
    assert (dataset.tile, dataset.images) == (96, [str(tmp_path / 'other/a.jpg')])


def test_a_scaling_in_the_test_pipeline_reaches_training_too():
    loader = dict(type='LoadOrientedImage', scaling=(0, 2047))
    settings = {f'test_dataloader.dataset.pipeline.0.{key}': value for key, value in loader.items()}
    cfg = build_config(Train(cfg_options=settings))
    assert cfg.train_dataloader.dataset.pipeline[0].scaling == cfg.model_input.scaling == (0, 2047)


def test_only_predicting_refuses_a_pipeline_that_the_rule_cannot_follow():
    steps = [dict(type='Resize', scale=(side, side), keep_ratio=True) for side in (64, 96)]
    cfg = Config(dict(test_pipeline=steps))
    assert input_of(cfg) == Input(resize=ResizeRule((64, 64)))
    with pytest.raises(UserError, match='only one resizing step'):
        input_of(cfg, strict=True)
