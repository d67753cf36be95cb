"""Between two lines of the log, a step reads nothing back, and the log is the same for it."""

import json
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from helpers.empty import write_empty
from helpers.engine import Mishap, assert_same_state, mishap, read
from helpers.waiting import reads
from mmengine.runner import EpochBasedTrainLoop

from retina_plugin.compat import late_scalars
from retina_plugin.config.catalog import load_config, shipped_configs
from retina_plugin.engine.hooks.progress import ProgressHook
from retina_plugin.engine.safeguards import add_safeguards
from retina_plugin.ops.fast.paths import gpu_path

PHOTO = 'retinanet_r18_fpn_focal_photo'

RUNS = []  # The runner that was watched last.


def narrowed(name, folder):
    """The config with few channels, and all else as it is."""
    cfg = load_config(name)
    backbone, neck = cfg.model.backbone, cfg.model.neck
    if backbone.type == 'TimmBackbone':
        backbone.update(name='test_vit', trained_blocks=1, tapped_blocks=(3, 4, 5))
        neck.in_channels = [128, *[backbone.get('mixed_channels', 192)] * 2]
    else:
        backbone.update(depth=18, base_channels=4)
        neck.in_channels = [4, 8, 16, 32]
    backbone.init_cfg, neck.out_channels = None, 32
    cfg.model.bbox_head.update(in_channels=32, feat_channels=32, stacked_convs=1)
    cfg.train_dataloader.update(num_workers=0, batch_size=1)
    cfg.update(val_cfg=None, val_dataloader=None, val_evaluator=None, auto_window=False)
    (folder / 'narrow.py').write_text(''.join(f'{k} = {v!r}\n' for k, v in cfg.to_dict().items()))
    return folder / 'narrow.py'


class Done(Exception):
    pass


def watch_steps(project, folder, name, *options, watcher=reads, first=1):
    """What `watcher` finds in two steps of `retina train`, from its first hook to its last."""
    found, run_iter = [], EpochBasedTrainLoop.run_iter

    def watched(loop, index, batch):
        RUNS[:] = [loop.runner]
        if index < first:
            return run_iter(loop, index, batch)
        with watcher() as seen:
            run_iter(loop, index, batch)
        found.extend(seen)
        if index > first:
            raise Done

    size = 64 if 'auto_window' not in load_config(name) else 144
    options = ('--epochs', 1, '--image-size', size, '--seed', 0, *options)
    with mock.patch.object(EpochBasedTrainLoop, 'run_iter', watched), pytest.raises(Done):
        project.train(folder / 'work', *options, config=narrowed(name, folder))
    return found


@pytest.mark.parametrize('name', shipped_configs())
def test_a_step_of_each_config_reads_nothing_back(project, tmp_path, name):
    if 'sweep' in (cfg := load_config(name)) or cfg.model.type == 'FasterRCNN':
        pytest.skip("a table of changes to another config, or MMDetection's own rival in one")
    with gpu_path():
        assert watch_steps(project, tmp_path, name) == []


def test_nor_does_float16_with_accumulation(project, tmp_path):
    options = ('optim_wrapper.dtype=float16', 'optim_wrapper.accumulative_counts=2')
    with gpu_path():
        assert watch_steps(project, tmp_path, PHOTO, *options, first=2) == []


def test_nor_does_a_step_with_empty_images(project, tmp_path):
    empty = write_empty(tmp_path / 'empty', 4)
    with gpu_path():
        assert watch_steps(project, tmp_path, PHOTO, '--empty', empty) == []


def test_nor_does_a_step_with_a_teacher(project, unbroken, tmp_path):
    teacher = '--teacher', unbroken[0] / 'model.pth'
    with gpu_path():
        assert watch_steps(project, tmp_path, 'retinanet_r50_fpn_focal', *teacher) == []
    assert 'train/loss_teacher_bbox' in RUNS[-1].message_hub.log_scalars


def test_that_check_catches_the_stock_runner(project, tmp_path):
    with gpu_path():
        found = watch_steps(project, tmp_path, 'retinanet_r50_fpn_focal', 'runner_type=Runner')
    assert any('message_hub.py' in each for each in found)


@pytest.mark.gpu
@pytest.mark.parametrize('name', ['retinanet_r50_fpn_focal', PHOTO])
@pytest.mark.parametrize('dtype', ['float16', 'auto'])
def test_on_a_card_no_step_waits(project, tmp_path, name, dtype):
    @contextmanager
    def strictly():
        torch.cuda.set_sync_debug_mode('error')
        try:
            yield []
        finally:
            torch.cuda.set_sync_debug_mode('default')

    options = ('--amp', f'optim_wrapper.dtype={dtype}')
    assert watch_steps(project, tmp_path, name, *options, watcher=strictly, first=3) == []


def test_the_log_and_the_curves_are_those_of_a_run_that_reads_at_once(project, tmp_path):
    options = ('default_hooks.logger.interval=3', 'optim_wrapper.clip_grad.max_norm=1')
    options += ('default_hooks.curves.type=CurvesHook', 'default_hooks.curves._delete_=True')
    options += ('--epochs', 2)

    def outputs(work):
        (log,) = work.glob('*/vis_data/scalars.json')
        lines = [json.loads(line) for line in log.read_text().splitlines()]
        lines = [[pair for pair in line.items() if 'time' not in pair[0]] for line in lines]
        saved = read(work / 'epoch_1.pth')['message_hub']['runtime_info']['curves']
        (bar,) = (hook for hook in Mishap.runner.hooks if isinstance(hook, ProgressHook))
        return lines, json.loads((work / 'history.json').read_text()), saved, bar._loss

    with gpu_path():
        assert project.train(tmp_path / 'late', *options) == 0
        late = outputs(tmp_path / 'late')
        with mock.patch.object(late_scalars, 'install'):
            assert project.train(tmp_path / 'at_once', *options) == 0
    assert late == outputs(tmp_path / 'at_once')
    assert 'grad_norm' in dict(late[0][0]) and len(late[1]['train']) == 8


def test_muon_on_the_gpus_path_resumes_exactly_and_stops_at_a_bad_step(project, tmp_path, capsys):
    muon = ('--epochs', 2, 'optim_wrapper.optimizer.type=ConvMuon')
    with gpu_path():
        assert project.train(tmp_path / 'a', *muon) == 0
        assert project.train(tmp_path / 'b', *muon, *mishap('bad_pixels', 5)) == 1
        assert 'diverged at step 5' in capsys.readouterr().err
        assert [step for step, _, _ in Mishap.seen][-1] == 8  # It was not looked at in between.
        before = read(tmp_path / 'b/epoch_1.pth')['ema_state_dict']
        for name, weight in Mishap.runner.model.named_parameters():
            assert torch.equal(weight, before[f'module.{name}'])
        assert project.train(tmp_path / 'b', *muon, '--resume') == 0
    assert_same_state(tmp_path / 'a/epoch_2.pth', tmp_path / 'b/epoch_2.pth')


@pytest.mark.parametrize('name', [PHOTO, 'retinanet_r18_fpn_focal_small'])
@pytest.mark.parametrize(
    ('device', 'given', 'workers'), [('cpu', None, 0), ('cuda', None, 8), ('cuda', 0, 0)]
)
def test_workers_are_chosen_by_device_unless_given(name, device, given, workers):
    cfg = load_config(name)
    cfg.merge_from_dict({} if given is None else {'train_dataloader.num_workers': given})
    with (
        mock.patch('mmengine.device.utils.DEVICE', device),
        mock.patch('sys.platform', 'linux'),
        mock.patch('retina_plugin.engine.fitting.workers._cores_of_rank', return_value=16),
    ):
        add_safeguards(cfg)
    assert cfg.train_dataloader.get('num_workers', 0) == workers
    assert cfg.train_dataloader.persistent_workers == bool(workers)
