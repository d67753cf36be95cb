import os
import pkgutil
import shutil

import huggingface_hub
import numpy as np
import pytest
import torch
import torch.utils.serialization
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader
from mmengine.utils.dl_utils import mmcv_full_available
from safetensors.torch import save_file

from retina_plugin.compat import find_loader
from retina_plugin.compat.safe_load import load_checkpoint
from retina_plugin.errors import UserError


def test_opens_what_mmengine_saves(tmp_path):
    torch.save({'log': HistoryBuffer([1.0, 3.0], [1, 1]), 'best': np.float64(0.5)}, tmp_path / 'a')
    loaded = load_checkpoint(tmp_path / 'a')
    assert (loaded['log'].mean(), loaded['best']) == (2.0, 0.5)


@pytest.mark.parametrize('call', ['mkdir', 'getattr'])
@pytest.mark.parametrize('by_url', [False, True])
def test_never_calls_what_a_file_names(call, by_url, tmp_path, monkeypatch):
    class Payload:
        def __reduce__(self):
            if call == 'mkdir':
                return os.mkdir, (str(tmp_path / 'made'),)
            return getattr, (HistoryBuffer, '__init__')

    torch.save({'meta': Payload()}, tmp_path / 'a')
    monkeypatch.setenv('TORCH_HOME', str(tmp_path))
    monkeypatch.setattr(
        torch.hub, 'download_url_to_file', lambda url, to, *_, **__: shutil.copy(tmp_path / 'a', to)
    )
    with pytest.raises(UserError, match='not plain data'):
        load_checkpoint('https://example.invalid/a.pth' if by_url else tmp_path / 'a')
    assert not (tmp_path / 'made').exists()


@pytest.mark.parametrize('content', [b'', b'hello', b'PK\x03\x04 cut short'])
def test_a_damaged_file_is_named(content, tmp_path):
    (tmp_path / 'bad.pth').write_bytes(content)
    with pytest.raises(UserError, match='bad.pth is damaged'):
        load_checkpoint(tmp_path / 'bad.pth')


def test_zeroed_bytes_anywhere_never_give_other_weights(tmp_path):
    weights = {name: torch.rand(300) + 1 for name in 'abc'}
    torch.save(weights, path := tmp_path / 'model.pth')
    whole, refused = path.read_bytes(), 0
    for start in range(0, len(whole) - 64, 32):
        path.write_bytes(whole[:start] + bytes(64) + whole[start + 64 :])
        try:
            loaded = load_checkpoint(path)
        except UserError as error:
            assert 'model.pth is damaged' in str(error)
            refused += 1
        else:  # Only padding was hit.
            torch.testing.assert_close(loaded, weights, rtol=0, atol=0)
    assert refused > 3 * 300 * 4 / 32


def test_files_that_have_no_checksums_still_open(tmp_path):
    torch.save({'a': torch.ones(1)}, tmp_path / 'old', _use_new_zipfile_serialization=False)
    with torch.utils.serialization.config.patch({'save.compute_crc32': False}):
        torch.save({'a': torch.ones(1)}, tmp_path / 'quick')
    assert load_checkpoint(tmp_path / 'old')['a'] == load_checkpoint(tmp_path / 'quick')['a'] == 1


def test_mmengine_looks_for_compiled_ops_on_a_python_with_no_find_loader(monkeypatch):
    before = mmcv_full_available()
    monkeypatch.delattr(pkgutil, 'find_loader')
    find_loader.install()
    assert mmcv_full_available() == before
    assert pkgutil.find_loader('json') and not pkgutil.find_loader('json.absent')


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
    with pytest.raises(
        UserError,
        match='(?s)/owner/model/resolve/main/model.safetensors .*local file.*from scratch',
    ):
        load_checkpoint('hf://owner/model')
