import pytest
import torch
from mmdet.registry import PARAM_SCHEDULERS
from mmengine import Config

from retina_plugin.commands.cli import parse
from retina_plugin.commands.records.train import Train
from retina_plugin.commands.train import build_config
from retina_plugin.config import flags, schedule
from retina_plugin.config.catalog import load_config
from retina_plugin.config.lookup import dicts_in
from retina_plugin.config.printing import QuickConfig
from retina_plugin.config.resizing import apply_image_size
from retina_plugin.errors import UserError

ONE_X = 'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py'
BY_STEP = 'mmdet::retinanet/retinanet_r50_fpn_90k_coco.py'


def config(*argv):
    return build_config(parse(Train, [str(word) for word in argv]))


def rates(cfg, per_epoch):
    """The rate at each step, as MMEngine's own schedulers set it, starting from 1."""
    steps = cfg.train_cfg.max_epochs * per_epoch
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    fitted = schedule.fit_to_run(cfg.param_scheduler, per_epoch, steps, fit_warmup=cfg.fit_warmup)
    given = dict(optimizer=optimizer, epoch_length=per_epoch)
    schedulers = [PARAM_SCHEDULERS.build(each, default_args=given) for each in fitted]
    result = []
    for step in range(1, steps + 1):
        result.append(optimizer.param_groups[0]['lr'])
        optimizer.step()
        for scheduler in schedulers:
            if not scheduler.by_epoch or step % per_epoch == 0:
                scheduler.step()
    return result


@pytest.mark.parametrize(
    ('name', 'epochs', 'drops'),
    [(ONE_X, 1, (24, 33)), (ONE_X, 5, (120, 165)), (ONE_X, 24, (576, 792)), (BY_STEP, 2, (48, 64))],
)
def test_warmup_takes_a_tenth_and_drops_keep_their_share(name, epochs, drops):
    found, (first, second) = rates(config(name, '--epochs', epochs), 36), drops
    warm = len(found) // 10
    assert found[0] == pytest.approx(0.001) and found[warm - 2] < 0.999
    expected = [1] * (first - warm + 1) + [0.1] * (second - first) + [0.01] * (len(found) - second)
    assert found[warm - 1 :] == pytest.approx(expected)


def test_a_run_too_short_for_warmup_has_none():
    assert rates(config(ONE_X, '--epochs', 1), 12)[:8] == [1] * 8


def test_the_full_coco_recipe_stays_as_written():
    written = load_config(ONE_X).param_scheduler
    stretched = config(ONE_X, '--epochs', 12).param_scheduler
    assert schedule.fit_to_run(stretched, 7330, 12 * 7330, fit_warmup=True) == written


def test_options_win_over_flags(project):
    options = ('param_scheduler.0.end=9', 'train_dataloader.batch_size=5')
    options += ('param_scheduler.1.milestones=[1]',)
    cfg = config(
        ONE_X, '--data', project.data, '--epochs', 2, '--batch-size', 3, '--cfg-options', *options
    )
    assert cfg.train_dataloader.batch_size == 5
    found = rates(cfg, 10)
    assert found[7] < 0.99 and found[8:12] == pytest.approx([1, 1, 0.1, 0.1])


@pytest.mark.parametrize(
    ('kind', 'expected'),
    [('SGD', (0.25, 'linear')), ('AdamW', (0.5, 'square-root')), ('RMSprop', (0.5, 'square-root'))],
)
def test_the_rule_suits_the_optimiser(kind, expected):
    optimizer = getattr(torch.optim, kind)([torch.zeros(1)], lr=0.1)
    assert schedule.lr_factor(optimizer, 4, 16) == expected


def test_image_size_scales_every_size_once():
    cfg = load_config('mmdet::retinanet/retinanet_r50_fpn_ms-640-800-3x_coco.py')
    cfg.test_dataloader = cfg.val_dataloader
    apply_image_size(cfg, 400)
    assert cfg.train_dataloader.dataset.dataset.pipeline[2].scale == [(400, 192), (400, 240)]
    for loader in (cfg.val_dataloader, cfg.test_dataloader):
        assert loader.dataset.pipeline[1].scale == (400, 240)


def test_data_goes_inside_wrappers_and_sets_every_class_count(project):
    cfg = load_config('mmdet::faster_rcnn/faster-rcnn_r50_fpn_ms-3x_coco.py')
    flags.apply_data(cfg, [str(project.data)])
    assert cfg.test_dataloader.dataset.split == 'test'
    assert cfg.train_dataloader.dataset.times == 3
    assert cfg.train_dataloader.dataset.dataset.split == 'train'
    assert cfg.val_dataloader.dataset.split == 'val'
    assert cfg.model.roi_head.bbox_head.num_classes == 3


def test_the_quick_dump_reads_back_equal(tmp_path):
    content = {
        **load_config(ONE_X).to_dict(),
        'names': ['it\'s "x"\n', 'C:\\new', 'chat noir' * 20],
        'odd_keys': [{'a.b': 1}, {'class': (2,)}, {3: {}}, {'ﬁsh': []}],
    }
    QuickConfig(content).dump(tmp_path / 'dump.py')
    assert Config.fromfile(tmp_path / 'dump.py').to_dict() == content


@pytest.mark.parametrize(
    ('text', 'expected'),
    [
        ('', ['RetinaMetric']),
        ("val_evaluator = dict(ann_file='mine.json')", ['RetinaMetric']),
        ("val_evaluator = dict(type='CocoMetric', classwise=True)", ['CocoMetric', 'RetinaMetric']),
        ("val_evaluator = [dict(type='VOCMetric')]", ['VOCMetric', 'RetinaMetric']),
    ],
)
def test_data_replaces_only_the_metric_that_was_inherited(project, tmp_path, text, expected):
    (tmp_path / 'mine.py').write_text(f"_base_ = '{ONE_X}'\n{text}\n")
    cfg = config(tmp_path / 'mine.py', '--data', project.data)
    metrics = list(dicts_in(cfg.val_evaluator))
    assert [metric.type for metric in metrics] == expected
    assert not any('ann_file' in metric for metric in metrics)
    assert cfg.test_evaluator == dict(type='RetinaMetric')


def test_a_decay_rate_that_nothing_would_read_is_refused():
    with pytest.raises(UserError, match='ignores paramwise_cfg.decay_rate'):
        config(ONE_X, '--cfg-options', 'optim_wrapper.paramwise_cfg.decay_rate=0.8')
