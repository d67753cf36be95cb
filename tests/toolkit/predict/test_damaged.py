"""Damage that shows only once a file's pixels are decoded."""

import numpy as np
import pytest
import tifffile
from helpers.deploy import picture, save_lively_model, save_picture, table

from retina_plugin.commands.cli import main
from retina_plugin.runtime.images.tiff import Tiff


@pytest.fixture(scope='module')
def model(tmp_path_factory):
    return save_lively_model(tmp_path_factory.mktemp('model') / 'model.pth')


def save_garbled(path, pages=1, garbled=0):
    """The last strip of one page is noise."""
    pixels = np.stack([picture(0, 96, 80)] * pages)
    tifffile.imwrite(path, pixels, photometric='rgb', compression='zlib', rowsperstrip=8)
    with tifffile.TiffFile(path) as tags:
        start = tags.pages[garbled].dataoffsets[-1]
    with open(path, 'r+b') as file:
        file.seek(start)
        file.write(b'\xff' * 16)


@pytest.mark.parametrize('tile', [[], ['--tile', '64']])
@pytest.mark.parametrize('pictures', [[], ['--no-pictures']])
def test_a_garbled_tiff_is_named_and_skipped(tmp_path, model, capsys, tile, pictures):
    save_picture(tmp_path / 'a.png')
    save_garbled(tmp_path / 'b.tif')
    save_picture(tmp_path / 'c.png')
    words = ['predict', model, str(tmp_path), '--out', str(tmp_path / 'out'), '--counts']
    assert main([*words, *tile, *pictures]) == 3
    assert f'Skipped: {tmp_path / "b.tif"} is truncated or damaged' in capsys.readouterr().err
    assert [row[0] for row in table(tmp_path / 'out' / 'counts.csv')[1:]] == ['a.png', 'c.png']


def test_a_garbled_page_is_left_out_however_large(tmp_path, model, capsys, monkeypatch):
    monkeypatch.setattr(Tiff.check, '__defaults__', (1,))
    save_garbled(tmp_path / 'a.tif', pages=3, garbled=1)
    assert main(['predict', model, str(tmp_path), '--out', str(tmp_path / 'out'), '--counts']) == 3
    assert 'is damaged in frame 1.' in capsys.readouterr().err
    assert [row[1] for row in table(tmp_path / 'out' / 'counts.csv')[1:]] == ['0', '2']
