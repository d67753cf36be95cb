"""The manual's first commands, typed as they are written, and its links."""

import os
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import retina_plugin as rp
from retina_plugin.cli.main import main
from retina_plugin.config import build
from retina_plugin.data.demo import DEMOS, draw_demo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / 'README.md', *sorted((ROOT / 'docs').glob('*.md'))]
NARROW = """
model = dict(
    backbone=dict(base_channels=4, init_cfg=None),
    neck=dict(in_channels=[4, 8, 16, 32], out_channels=32),
    bbox_head=dict(in_channels=32, feat_channels=32, stacked_convs=1),
)
"""


def blocks(page, language):
    return re.findall(rf'```{language}\n(.*?)```', (ROOT / page).read_text(encoding='utf-8'), re.S)


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """A folder with a little demo data. The default config is narrowed, and downloads nothing."""
    data = tmp_path / 'my_data'
    draw_demo(replace(DEMOS['demo'], train_images=8, val_images=3), data)
    (tmp_path / 'new_photos').mkdir()
    photo = next(path for path in (data / 'val').iterdir() if path.suffix != '.json')
    shutil.copy(photo, tmp_path / 'new_photos')
    shutil.copy(photo, tmp_path / 'photo.jpg')
    (tmp_path / 'narrow.py').write_text(
        f"_base_ = 'retina_plugin::{build.DEFAULT_CONFIG}.py'\n{NARROW}"
        'auto_epochs = dict(images=1, power=2, least=2, validations=1)\n'
    )
    monkeypatch.setattr(build, 'DEFAULT_CONFIG', str(tmp_path / 'narrow.py'))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize('page', ['README.md', 'docs/start.md'])
def test_the_commands_lead_to_an_exported_model(desk, page):
    lines = [line for block in blocks(page, 'sh') for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith('retina ')]
    assert [words[1] for words in commands] == ['check', 'train', 'test', 'predict', 'export']
    assert [main(words[1:]) for words in commands] == [0] * 5
    assert len(os.listdir(desk / 'found/drawn')) == 1
    assert rp.Detector(desk / 'model.onnx').classes == rp.check('my_data').classes


def test_the_python_example_does_too(desk):
    (program,) = blocks('docs/start.md', 'python')
    exec(program, {})
    assert all((desk / name).exists() for name in ('drawn.jpg', 'model.onnx', 'scores/errors.html'))


@pytest.mark.parametrize('page', PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r'\]\((?!http)([^)]+)\)', page.read_text(encoding='utf-8')):
        name, _, anchor = link.partition('#')
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r'^#+ (.*)', target.read_text(encoding='utf-8'), re.M)
            assert anchor in [re.sub(r'[^\w -]', '', h).lower().replace(' ', '-') for h in headings]
