"""One trained model, opened every way that a user can."""

import json
import shutil

import cv2
import numpy as np
import pytest
from helpers.deploy import assert_same, lively_weights, save_picture
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmengine import load

from retina_plugin import Detections, Detector, config_path
from retina_plugin.commands.cli import main
from retina_plugin.modelfile.file import load_model, save_model

pytestmark = pytest.mark.filterwarnings('ignore:The cap of', 'ignore::UserWarning')
SIZES = [(120, 90), (60, 150), (200, 70), (120, 90)]


def retina(*args):
    assert main(list(map(str, args))) == 0


def write_labels(folder, boxes_by_image):
    images = [
        dict(id=n, file_name=f'{n}.png', width=width, height=height)
        for n, (width, height) in enumerate(SIZES)
    ]
    boxes = [(n, *box) for n, each in enumerate(boxes_by_image) for box in each]
    annotations = [
        dict(id=id, image_id=n, bbox=box, category_id=label)
        for id, (n, box, label) in enumerate(boxes)
    ]
    categories = [dict(id=0, name='cat'), dict(id=1, name='dog')]
    for split, prefix in (('train', 'trained_'), ('val', '')):
        named = [dict(image, file_name=prefix + image['file_name']) for image in images]
        content = dict(images=named, annotations=annotations, categories=categories)
        (folder / f'{split}.json').write_text(json.dumps(content))


@pytest.fixture(scope='module')
def run(tmp_path_factory, tiny_config):
    """A work folder from `retina train`. The data that it names is gone; `../data` is a copy."""
    root = tmp_path_factory.mktemp('agreement')
    for n, size in enumerate(SIZES):
        save_picture(root / 'gone' / f'{n}.png', n, *size)
        save_picture(root / 'gone' / f'trained_{n}.png', n + len(SIZES), *size)
    write_labels(root / 'gone', [[([5, 5, 40, 40], n % 2)] for n in range(len(SIZES))])
    work = root / 'work'
    retina('train', tiny_config, '--data', root / 'gone', '--epochs', 1, '--work-dir', work)
    shutil.move(root / 'gone', root / 'data')

    # One step teaches nothing, so give it weights that find things, and label some of those.
    file = load_model(work / 'model.pth')
    file.state_dict = lively_weights(file.config['model'])
    save_model(work / 'model.pth', file)
    paths = [root / 'data' / f'{n}.png' for n in range(len(SIZES))]
    found = Detector(work / 'model.pth', threshold='all')(paths)
    labels = [
        [
            ([x1, y1, (x2 - x1) * 0.87, y2 - y1], int(label))
            for (x1, y1, x2, y2), label in zip(each.boxes[:20:2].tolist(), each.labels[:20:2])
        ]
        for each in found
    ]
    write_labels(root / 'data', labels)
    return work


def score(run, config, model, out, *flags):
    retina('test', config, model, '--data', run.parent / 'data', '--work-dir', out, *flags)
    return json.loads((out / 'metrics.json').read_text())


@pytest.mark.parametrize(
    'flags', [(), ('--batch-size', 3, '--cfg-options', 'test_cfg.type=UnpaddedTestLoop')]
)
def test_the_detector_gives_what_retina_test_scores(run, tiny_config, tmp_path, flags):
    score(run, tiny_config, run / 'model.pth', tmp_path, '--out', tmp_path / 'all.pkl', *flags)
    samples, detector = load(tmp_path / 'all.pkl'), Detector(run / 'model.pth', threshold='all')
    assert len(samples) == len(SIZES)
    for sample in samples:
        scored = (sample['pred_instances'][key].numpy() for key in ('bboxes', 'scores', 'labels'))
        assert_same(detector(sample['img_path']), Detections(*scored))


def test_an_exported_file_scores_the_same(run, tiny_config, tmp_path):
    retina('export', run / 'model.pth', '--out', tmp_path / 'model.onnx')
    expected = score(run, tiny_config, run / 'model.pth', tmp_path / 'torch')
    metrics = score(run, tiny_config, tmp_path / 'model.onnx', tmp_path / 'onnx')
    assert 0.1 < expected['coco/bbox_mAP'] < 0.9
    assert metrics == pytest.approx(expected, abs=1e-4)
    assert (tmp_path / 'onnx' / 'confusion_matrix.png').exists()


@pytest.mark.parametrize('saved', [True, False], ids=['saved config', 'config and num_classes'])
def test_init_detector_needs_no_data_set(run, tiny_config, tmp_path, monkeypatch, saved):
    monkeypatch.chdir(tmp_path)
    config = run / 'tiny.py' if saved else tiny_config
    options = None if saved else {'model.bbox_head.num_classes': 2}
    model = init_detector(config, str(run / 'model.pth'), device='cpu', cfg_options=options)
    assert model.dataset_meta['classes'] == ('cat', 'dog')
    path = str(run.parent / 'data' / '1.png')
    for image in (path, cv2.imread(path)):
        found = inference_detector(model, image).pred_instances.numpy()
        expected = Detector(run / 'model.pth', threshold='all')(path)
        assert_same(Detections(found.bboxes, found.scores, found.labels), expected)


def test_det_inferencer_needs_no_data_set(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = str(run.parent / 'data' / '1.png')
    inferencer = DetInferencer(str(run / 'tiny.py'), str(run / 'model.pth'), show_progress=False)
    (found,) = inferencer(path, out_dir='out')['predictions']
    found = Detections(*(np.array(found[key]) for key in ('bboxes', 'scores', 'labels')))
    assert_same(found, Detector(run / 'model.pth', threshold='all')(path))
    assert (tmp_path / 'out' / 'vis' / '1.png').exists()


def test_a_shipped_config_opens_without_coco_or_a_download(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = config_path('retinanet_r18_fpn_focal_small')
    result = DetInferencer(config, show_progress=False)(save_picture(tmp_path / 'a.png'))
    assert set(result['predictions'][0]) == {'bboxes', 'scores', 'labels'}
