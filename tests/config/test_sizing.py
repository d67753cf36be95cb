import pytest
from helpers.datasets import write_csv

from retina_plugin.config.build import build_config
from retina_plugin.config.options import Options
from retina_plugin.config.sizing import AutoEpochs, fit_epochs

RULE = 'auto_epochs = dict(epochs=12, images=48, power=0.5)'


def fitted(tmp_path, text=RULE, **options):
    config = tmp_path / 'config.py'
    config.write_text(f"_base_ = 'retina_plugin::retinanet_r18_fpn_focal.py'\n{text}")
    options = Options(config=str(config), data=str(write_csv(tmp_path / 'data')), **options)
    cfg = build_config(options)
    return cfg, fit_epochs(cfg, options)


def test_more_images_get_more_steps_in_fewer_epochs():
    rule, sizes = AutoEpochs(epochs=20, images=450), (50, 450, 5000, 50_000)
    assert [rule.epochs_for(size) for size in sizes] == [75, 20, 5, 4]


def test_the_schedule_follows_the_length_that_was_chosen(tmp_path):
    cfg, said = fitted(tmp_path)  # A sixteenth of the images, so four times the epochs.
    assert said.startswith('48 epochs were chosen for 3 training images.')
    assert (cfg.train_cfg.max_epochs, cfg.train_cfg.val_interval) == (48, 12)
    assert cfg.param_scheduler[1].milestones == [32, 44]
    assert cfg.default_hooks.checkpoint.interval == 50
    assert fit_epochs(cfg, Options()) is None


def test_tiles_count_in_place_of_images(tmp_path):
    assert 'for 27 tiles' in fitted(tmp_path, tile=32)[1]  # 3 x 3 on each 80 x 64 image.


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
    assert cfg.train_cfg.max_epochs == epochs and said is None
