"""Stand-ins for the machines that we lack."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from helpers.engine import Mishap, Project
from mmengine.device import get_device, utils

import retina_plugin as rp
from retina_plugin.compat.device import use_device, why_no_gpu
from retina_plugin.errors import UserError


@pytest.fixture
def nvidia(monkeypatch):
    monkeypatch.delenv('CUDA_VISIBLE_DEVICES', raising=False)
    monkeypatch.setattr('shutil.which', lambda name: name)
    monkeypatch.setattr(torch.backends.mps, 'is_available', lambda: False)
    monkeypatch.setattr(torch.backends.cuda, 'is_built', lambda: True)
    monkeypatch.setattr(torch.cuda, 'init', mock.Mock())
    monkeypatch.setattr(torch.cuda, 'device_count', lambda: 2)
    monkeypatch.setattr(torch, 'ones', mock.Mock())


def test_an_old_driver_or_a_cpu_build_is_named(nvidia, monkeypatch):
    torch.cuda.init.side_effect = RuntimeError('The NVIDIA driver on your system is too old')
    assert 'too old' in why_no_gpu()
    with pytest.raises(UserError, match='too old'), use_device('cuda'):
        pass
    monkeypatch.setattr(torch.backends.cuda, 'is_built', lambda: False)
    assert 'built without CUDA' in why_no_gpu()
    monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '')
    assert why_no_gpu() is None


def test_a_card_that_torch_has_no_kernels_for_is_passed_over(nvidia, monkeypatch):
    monkeypatch.setattr(utils, 'DEVICE', 'cuda')
    torch.ones.side_effect = RuntimeError('CUDA error: no kernel image is available\nMore.')
    with use_device(None):
        assert get_device() == 'cpu' and why_no_gpu().endswith('no kernel image is available')
    assert get_device() == 'cuda'


def test_a_numbered_gpu_becomes_the_current_one(nvidia, monkeypatch):
    monkeypatch.setattr(torch.cuda, 'device', mock.Mock(return_value=nullcontext()))
    with use_device('cuda:1'):
        assert get_device() == 'cuda'
    torch.cuda.device.assert_called_once_with(1)
    with pytest.raises(UserError, match='the last GPU here is cuda:1'), use_device('cuda:2'):
        pass


def test_apple_silicon_uses_the_cpu_unless_asked(monkeypatch):
    monkeypatch.setattr(utils, 'DEVICE', 'mps')
    monkeypatch.setattr(torch.backends.mps, 'is_available', lambda: True)
    with use_device(None):
        assert get_device() == 'cpu' and '--device mps' in why_no_gpu()
    with use_device('mps'):
        assert get_device() == 'mps'


@pytest.mark.gpu
@pytest.mark.parametrize(('device', 'used'), [(None, 'cuda'), ('cuda:0', 'cuda'), ('cpu', 'cpu')])
def test_training_and_scoring_on_a_machine_with_a_gpu(tmp_path, device, used):
    project = Project(tmp_path)
    where = dict(data=project.data, device=device)
    run = rp.train(project.config, work_dir=tmp_path / 'run', epochs=1, **where)
    assert next(Mishap.runner.model.parameters()).device.type == used
    scored = rp.evaluate(run.model, split='val', work_dir=tmp_path / 'scores', **where)
    assert scored.metrics['coco/bbox_mAP'] == pytest.approx(run.metrics['coco/bbox_mAP'], abs=0.01)
