"""A very large training split is checked by a sample, and a damaged image still stops no run."""

import json
from pathlib import Path

import pytest
from helpers.frames import SIZE, photos, saved
from mmengine import Config

from retina_plugin.data.labels import cleaning
from retina_plugin.data.samples.dataset import RetinaDataset
from retina_plugin.engine.data_checks import preflight


@pytest.mark.parametrize(('damaged', 'kept'), [(0, 7), (3, 8)], ids=['sampled', 'not sampled'])
def test_a_damaged_image_is_named_and_never_served(tmp_path, monkeypatch, log, damaged, kept):
    monkeypatch.setattr(cleaning, 'OPEN_AT_ONCE', 2)
    monkeypatch.setattr(cleaning, '_OPEN_BEFORE_TRAINING', 4)
    paths = list(map(Path, saved(tmp_path, photos(range(8))).images.path))
    paths[damaged].write_bytes(paths[damaged].read_bytes()[:900])
    width, height = SIZE
    coco = dict(
        images=[
            dict(id=at, file_name=path.name, width=width, height=height)
            for at, path in enumerate(paths)
        ],
        annotations=[dict(id=at, image_id=at, category_id=1, bbox=[1, 1, 9, 9]) for at in range(8)],
        categories=[dict(id=1, name='disc')],
    )
    (tmp_path / 'boxes.json').write_text(json.dumps(coco))
    keys = dict(ann_file=str(tmp_path / 'boxes.json'), pipeline=[dict(type='LoadImageFromFile')])
    loader = dict(dataset=dict(keys, type='RetinaDataset'))
    preflight(Config(dict(train_dataloader=loader)), ['train'])
    dataset = RetinaDataset(**keys)
    served = {dataset[index]['img_path'] for index in range(len(dataset))}
    assert len(dataset) == kept and served == set(map(str, paths)) - {str(paths[damaged])}
    assert paths[damaged].name in log.text
