import os

import huggingface_hub
import numpy as np
import pytest
import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader
from safetensors.torch import save_file

from retina_plugin.compat import installation
from retina_plugin.compat.safe_load import load_checkpoint
from retina_plugin.errors import UserError


def test_opens_what_mmengine_saves(tmp_path):
    torch.save({'log': HistoryBuffer([1.0, 3.0], [1, 1]), 'best': np.float64(0.5)}, tmp_path / 'a')
    loaded = load_checkpoint(tmp_path / 'a')
    assert (loaded['log'].mean(), loaded['best']) == (2.0, 0.5)


@pytest.mark.parametrize('call', ['mkdir', 'getattr'])
def test_never_calls_what_a_file_names(call, tmp_path):
    class Payload:
        def __reduce__(self):
            if call == 'mkdir':
                return os.mkdir, (str(tmp_path / 'made'),)
            return getattr, (HistoryBuffer, '__init__')

    torch.save({'meta': Payload()}, tmp_path / 'a')
    with pytest.raises(UserError, match='not plain data'):
        load_checkpoint(tmp_path / 'a')
    assert not (tmp_path / 'made').exists()


@pytest.mark.parametrize('content', [b'', b'hello', b'PK\x03\x04 cut short'])
def test_a_damaged_file_is_named(content, tmp_path):
    (tmp_path / 'bad.pth').write_bytes(content)
    with pytest.raises(UserError, match='bad.pth is damaged'):
        load_checkpoint(tmp_path / 'bad.pth')


def test_hub_and_local_safetensors(tmp_path, monkeypatch):
    path = str(tmp_path / 'model.safetensors')
    save_file({'conv1.weight': torch.ones(2), 'fc.bias': torch.ones(1)}, path)
    monkeypatch.setattr(huggingface_hub, 'hf_hub_download', lambda *_: path)
    assert list(CheckpointLoader.load_checkpoint('hf://owner/model')) == ['conv1.weight']
    assert load_checkpoint(path)['conv1.weight'].tolist() == [1, 1]


def test_a_failed_download_says_what_else_to_do(monkeypatch):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, 'hf_hub_download', offline)
    with pytest.raises(UserError, match='(?s)owner/model.*local file.*from scratch'):
        load_checkpoint('hf://owner/model')


def test_two_mmcvs_are_reported(monkeypatch):
    monkeypatch.setattr(installation, '_version', {'mmcv': '2.0.1', 'mmcv-lite': '2.1.0'}.get)
    with pytest.raises(ImportError, match='mmcv 2.0.1 and mmcv-lite 2.1.0'):
        installation.check()
