from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from retina_plugin.data.demo import COLOURS, DEMOS, demo_folder, draw_demo
from retina_plugin.data.labels.loading import load_data
from retina_plugin.errors import UserError
from retina_plugin.runtime.images.raster import open_raster

SMALL = {name: replace(demo, train_images=6, val_images=3) for name, demo in DEMOS.items()}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob('*.*')}


@pytest.mark.parametrize(('name', 'classes'), [('demo', 4), ('demo-imbalanced', 20)])
def test_every_box_holds_a_shape_of_its_colour(tmp_path, monkeypatch, name, classes):
    monkeypatch.setenv('XDG_CACHE_HOME', str(tmp_path))
    monkeypatch.setitem(DEMOS, name, SMALL[name])
    data = load_data(name)
    assert (len(data.classes), len(data.findings)) == (classes, 0)
    split = data.splits['train']
    assert len(split.boxes.label) >= 6
    for image, label, box in zip(split.boxes.image, split.boxes.label, split.boxes.xyxy):
        x1, y1, x2, y2 = box.astype(int)
        pixels = open_raster(split.images.path[image])[y1:y2, x1:x2].astype(int)
        colour = COLOURS[data.classes[label].split()[0]]
        assert (np.abs(pixels - colour).max(2) < 35).mean() > 0.4  # A triangle fills half its box.


def test_processes_that_draw_at_once_get_one_whole_seeded_copy(tmp_path, monkeypatch):
    monkeypatch.setenv('XDG_CACHE_HOME', str(tmp_path))
    with ThreadPoolExecutor(3) as pool:
        [folder] = set(pool.map(demo_folder, [SMALL['demo']] * 3))
    assert list(folder.parent.iterdir()) == [folder]
    draw_demo(SMALL['demo'], tmp_path / 'again')
    assert contents(folder) == contents(tmp_path / 'again')
    assert len(set(contents(folder).values())) == 6 + 3 + 2  # No image is in both splits.


def test_a_cache_that_cannot_be_written_is_explained(tmp_path, monkeypatch):
    (tmp_path / 'file').touch()
    monkeypatch.setenv('XDG_CACHE_HOME', str(tmp_path / 'file'))
    with pytest.raises(UserError, match='XDG_CACHE_HOME'):
        demo_folder(SMALL['demo'])
