"""What `test` counts is what `predict` gives."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from helpers.deploy import CLASSES, assert_same, picture, save_lively_model, stock_config
from mmengine.device import utils as mmengine_device

import retina_plugin as rp

pytestmark = pytest.mark.filterwarnings('ignore:The cap of')
STORED = dict(zip(CLASSES, (0.4, 0.15, 0.25)))
WIDTH, HEIGHT = 150, 100


@pytest.fixture(scope='module')
def data(tmp_path_factory):
    """One image, whose left side is marked as no data."""
    folder = tmp_path_factory.mktemp('data')
    pixels = np.maximum(picture(0, WIDTH, HEIGHT), 1)
    pixels[:, :40] = 0
    tifffile.imwrite(folder / 'a.tif', pixels, extratags=[(42113, 's', 0, '0', True)])
    content = dict(
        images=[dict(id=0, file_name='a.tif', width=WIDTH, height=HEIGHT)],
        annotations=[dict(id=0, image_id=0, bbox=[50, 5, 40, 40], category_id=0)],
        categories=[dict(id=label, name=name) for label, name in enumerate(CLASSES)],
    )
    (folder / 'test.json').write_text(json.dumps(content))
    return folder


def model_with(folder, changes=None, pad=False, **weights):
    cfg = stock_config(changes)
    if pad:
        cfg.test_dataloader.dataset.pipeline.insert(2, dict(type='Pad', size=(128, 96)))
    return save_lively_model(folder / 'model.pth', cfg, thresholds=STORED, **weights)


@pytest.mark.parametrize(
    ('tile', 'suffix', 'model'),
    [
        (None, 'pth', {}),
        (None, 'pth', dict(pad=True, changes={'model.test_cfg.nms.iou_threshold': 0.85})),
        (None, 'pth', dict(changes={'model.test_cfg.max_per_img': 12})),
        (64, 'pth', {}),
        (64, 'pth', dict(changes={'model.test_cfg.nms.class_agnostic': True})),
        (64, 'onnx', {}),
    ],
    ids=str,
)
def test_scoring_counts_the_boxes_that_predicting_gives(data, tmp_path, tile, suffix, model):
    file = model_with(tmp_path, **model)
    file = rp.export(file, tmp_path / 'model.onnx').path if suffix == 'onnx' else file
    scored = rp.evaluate(file, data=data, tile=tile, work_dir=tmp_path / 'scores')
    result = scored.details.results[0].without_cap()
    everything = rp.Detector(file, tile=tile, threshold='all')(data / 'a.tif')
    assert_same(everything, rp.Detections(result.boxes, result.scores, result.labels))

    predicted = rp.Detector(file, tile=tile)(data / 'a.tif')
    assert {n: scored.metrics.get(f'coco/counted/{n}', 0) for n in CLASSES} == predicted.counts
    for thresholds in (STORED, *(dict.fromkeys(CLASSES, each) for each in (0.1, 0.5))):
        found = replace(scored.details, stored_thresholds=thresholds).review.found
        counted = rp.Detections(found.boxes, found.scores, found.labels)
        detector = rp.Detector(file, tile=tile, class_thresholds=thresholds)
        assert_same(detector(data / 'a.tif'), counted.select(np.argsort(-counted.scores)))


def test_an_image_and_a_tile_have_the_same_cap_in_both(data, tmp_path):
    file = model_with(tmp_path, {'model.test_cfg.nms.iou_threshold': 0.9}, bias=-1)
    for tile in (None, WIDTH):
        scored = rp.evaluate(file, data=data, tile=tile, work_dir=tmp_path / str(tile))
        found = rp.Detector(file, tile=tile, threshold='all')(data / 'a.tif')
        assert len(scored.details.results[0].without_cap()) == len(found) > 1000


def test_predicting_passes_over_apples_gpu_as_training_does(tmp_path, monkeypatch):
    file = model_with(tmp_path)
    monkeypatch.setattr(mmengine_device, 'DEVICE', 'mps')
    assert len(rp.Detector(file)(picture(0)))
