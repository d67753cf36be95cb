import json

import pytest
from mmengine import Config

from retina_plugin.benchmarking import aspects, costs
from retina_plugin.commands.benchmark import variants
from retina_plugin.commands.cli import main
from retina_plugin.commands.records.benchmark import Benchmark
from retina_plugin.config.catalog import load_config
from retina_plugin.errors import UserError

ATSS = 'mmdet::atss/atss_r50_fpn_1x_coco.py'
TWO_STAGE = 'sweeps/faster_rcnn_small'
MASKS = 'mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py'
OWN_HEAD = """
from mmdet.registry import MODELS
from retina_plugin.models import PriorRetinaHead

@MODELS.register_module()
class UnluckyHead(PriorRetinaHead):
    def loss_by_feat_single(self, *args, **kwargs):
        return [loss * float('nan') for loss in super().loss_by_feat_single(*args, **kwargs)]
"""


@pytest.fixture
def derived(tiny_config, tmp_path):
    def write(name, **settings):
        lines = [f'{key} = {value!r}\n' for key, value in settings.items()]
        (path := tmp_path / f'{name}.py').write_text(f'_base_ = {str(tiny_config)!r}\n')
        path.write_text(path.read_text() + ''.join(lines))
        return str(path)

    return write


def rows(*configs, **options):
    return variants(Benchmark(tuple(map(str, configs)), same_recipe=True, **options))


def test_only_the_detector_differs(derived):
    first = derived(
        'first',
        model=dict(
            data_preprocessor=dict(mean=[1, 2, 3]),
            backbone=dict(out_indices=(1, 2, 3)),
            neck=dict(in_channels=[16, 32, 64], start_level=0),
            test_cfg=dict(score_thr=0.2, max_per_img=7),
        ),
        custom_hooks=[dict(type='EMAHook')],
        optim_wrapper=dict(paramwise_cfg=dict(custom_keys=dict(retina_cls=dict(lr_mult=0.5)))),
    )
    others = ATSS, TWO_STAGE, 'mmdet::yolof/yolof_r50-c5_8xb8-1x_coco.py'
    found = rows(first, *others, data='demo', epochs=3, batch_size=2, image_size=96)
    assert [row.errors for row in found] == [{}] * 4
    ours, atss, two_stage, yolof = (row.cfg for row in found)
    for cfg in (atss, two_stage, yolof):
        differing = {key for key in {*cfg, *ours} if cfg.get(key) != ours.get(key)}
        assert differing == {'model', 'work_dir', 'optim_wrapper'}
        assert cfg.optim_wrapper.paramwise_cfg.custom_keys == {'_cls.': dict(lr_mult=0.5)}
        assert cfg.model.data_preprocessor.mean == [1, 2, 3]
    assert (atss.model.neck.in_channels, atss.model.neck.start_level) == ([16, 32, 64], 0)
    assert two_stage.model.neck.in_channels == [8, 16, 32, 64]
    assert (yolof.model.neck.in_channels, yolof.model.backbone.out_indices) == (64, (3,))
    final, proposals = two_stage.model.test_cfg.rcnn, two_stage.model.test_cfg.rpn
    assert (final.score_thr, final.max_per_img, proposals.max_per_img) == (0.2, 7, 250)
    assert aspects.compare({row.name: row.cfg for row in found})[1] == {}
    assert costs.measure(two_stage, None, 1)['gflops'] > 0


def test_a_pure_python_row_can_be_written_out(tiny_config, tmp_path):
    text = load_config(tiny_config).pretty_text.replace("type='FPN'", 'type=FPN')
    (path := tmp_path / 'pure.py').write_text(f'from mmdet.models.necks.fpn import FPN\n{text}')
    written = Config.fromstring(rows(tiny_config, path)[1].cfg.pretty_text, '.py')
    assert written.model.neck.type == 'FPN'


def test_a_floor_that_follows_the_prior_stays_and_is_named():
    found = rows('paper/retinanet_r50_fpn_paper', 'paper/retinanet_r50_fpn_sampling_free')
    assert aspects.compare({row.name: row.cfg for row in found})[1] == {
        'score floor': ['retinanet_r50_fpn_sampling_free']
    }


def test_what_cannot_be_made_equal_is_refused(derived, tiny_config):
    sweep = {
        'optim_wrapper.optimizer.lr': 0.5,
        'model.backbone.frozen_stages': 2,
        'model.test_cfg.score_thr': 0.5,
        'image_size': 128,
    }
    refused = {
        derived('own', sweep={key: {key: value} for key, value in sweep.items()}): [*sweep],
        derived('hooked', custom_hooks=[dict(type='MeanTeacherHook')]): ['its MeanTeacherHook'],
        MASKS: ['masks'],
        'mmdet::faster_rcnn/faster-rcnn_r50-caffe-dc5_1x_coco.py': ['no neck'],
    }
    reasons = [reason for each in refused.values() for reason in each]
    for row, reason in zip(rows(tiny_config, *refused)[1:], reasons, strict=True):
        assert reason in row.errors['loading'], row.name

    wider = derived('wider', model=dict(bbox_head=dict(feat_channels=16)))
    _, same, other = rows(derived('tuned', load_from='model.pth'), tiny_config, wider)
    assert same.cfg.load_from == 'model.pth' and 'load_from' in other.errors['loading']
    with pytest.raises(UserError, match='no config nowhere'):
        rows('nowhere', tiny_config)
    with pytest.raises(UserError, match='--checkpoints'):
        rows(tiny_config, checkpoints=('model.pth',))


def test_a_detector_with_masks_is_costed():
    (row,) = variants(Benchmark(MASKS, image_size=64, batch_size=1))
    cfg = row.cfg
    cfg.merge_from_dict(
        {
            'model.backbone': dict(depth=18, base_channels=8),
            'model.neck.in_channels': [8, 16, 32, 64],
            'model.train_cfg.rcnn.sampler.num': 4,
            'model.test_cfg.rpn.max_per_img': 2,
        }
    )
    assert costs.measure(cfg, None, 1)['train_images_per_second'] > 0


def test_a_users_subclass_reaches_the_runs_own_process(derived, tmp_path, monkeypatch):
    (tmp_path / 'unlucky_parts.py').write_text(OWN_HEAD)
    monkeypatch.syspath_prepend(tmp_path)
    own = derived(
        'own',
        custom_imports=dict(imports=['unlucky_parts']),
        model=dict(bbox_head=dict(type='UnluckyHead')),
    )
    assert rows(derived('plain'), own)[1].cfg.custom_imports.imports[-1] == 'unlucky_parts'
    line = f'benchmark {own} --train --data demo --no-costs --work-dir {tmp_path}/out'
    assert main(line.split()) == 0
    (row,) = json.loads((tmp_path / 'out' / 'benchmark.json').read_text())['rows']
    assert row['diverged'] == '1 of 1'
