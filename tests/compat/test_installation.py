"""Two distributions in one folder, and the installer that keeps that from happening."""

import runpy
import shlex
import sys
from pathlib import Path

import pytest

from retina_plugin.commands.cli import main
from retina_plugin.compat import installation

ROOT = Path(__file__).parents[2]
FORK = {
    'onedl-mmcv 2.3.6': 'mmcv',
    'onedl-mmdetection 3.5.1': 'mmdet',
    'onedl-mmengine 0.10.12': 'mmengine',
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Records distributions as pip does, in an environment that has no others."""
    monkeypatch.setattr(sys, 'path', [each for each in sys.path if 'site-packages' not in each])

    def install(folders, site='site'):
        for release, folder in folders.items():
            name, version = release.split()
            info = tmp_path / site / f'{name.replace("-", "_")}-{version}.dist-info'
            info.mkdir(parents=True)
            (info / 'METADATA').write_text(f'Name: {name}\nVersion: {version}\n')
            (info / 'top_level.txt').write_text(folder)
        sys.path.insert(0, str(tmp_path / site))

    return install


def test_a_fork_that_pip_overwrote_is_named_with_the_fix(install):
    install(FORK | {'mmdet 3.3.0': 'mmdet', 'mmcv-lite 2.1.0': 'mmcv'})
    with pytest.raises(ImportError, match='onedl-mmdetection 3.5.1 and mmdet 3.3.0') as error:
        installation.check()
    lines = str(error.value).splitlines()
    assert '  pip uninstall -y onedl-mmcv mmcv-lite onedl-mmdetection mmdet' in lines
    assert '  pip install onedl-mmcv==2.3.6 onedl-mmdetection==3.5.1' in lines


def test_a_fork_in_front_of_another_environment_is_no_clash(install):
    install({'mmdet 3.3.0': 'mmdet'}, 'system')
    install(FORK)
    assert not list(installation.clashes())


@pytest.mark.parametrize(
    'pair', [('mmcv 2.1.0', 'mmcv-lite 2.1.0'), ('onnxruntime-gpu 1.20', 'onnxruntime 1.22')]
)
def test_a_clash_that_still_runs_is_found_and_stops_nothing(install, pair):
    install(dict.fromkeys(pair, ''))
    installation.check()
    assert ' and '.join(pair) in installation.advice(list(installation.clashes()))


def test_the_command_gives_the_fix_with_no_traceback(install, capsys):
    install({'mmcv 2.0.1': 'mmcv', 'mmcv-lite 2.1.0': 'mmcv'})
    assert main(['doctor']) == 1
    assert capsys.readouterr().err.startswith('error: mmcv 2.0.1 and mmcv-lite 2.1.0')


@pytest.mark.parametrize(
    ('present', 'brought'),
    [
        ({}, {'mmcv-lite', 'mmdet', 'mmengine'}),
        ({'mmcv 2.1.0': 'mmcv', 'mmdet 3.2.0': 'mmdet'}, {'mmdet', 'mmengine'}),
        (FORK, set()),
    ],
)
def test_the_installer_brings_nothing_that_would_overwrite(
    install, present, brought, monkeypatch, capsys
):
    install(present | {'torch 2.8.0+cu126': 'torch'})
    monkeypatch.setattr(sys, 'argv', ['install.py', '--dry-run', 'onnx'])
    assert runpy.run_path(str(ROOT / 'tools/install.py'))['main']() == 0
    *_, needs, package = map(shlex.split, capsys.readouterr().out.splitlines())
    assert {word.partition('>')[0] for word in needs if word.startswith('mm')} == brought
    assert {'onnxruntime', 'safetensors', 'timm', 'torch==2.8.0+cu126'} <= set(needs)
    assert package[-2:] == ['--no-deps', str(ROOT)]
