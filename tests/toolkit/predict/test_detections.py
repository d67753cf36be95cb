"""What a result holds, and what can be done with it."""

import json
import pickle
import weakref

import numpy as np
import pytest
from helpers.deploy import picture, save_lively_model, save_picture
from PIL import Image

from retina_plugin import Detections, Detector
from retina_plugin.errors import UserError
from retina_plugin.toolkit.predict.torch_network import TorchNetwork

pytestmark = pytest.mark.filterwarnings('ignore:The cap of')
IMAGE = picture(0, 96, 64)  # The size that the model takes, so boxes are not scaled.


@pytest.fixture(scope='module')
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp('model') / 'model.pth'
    return save_lively_model(path, thresholds={'cat': 0.6, 'dog': 0.2})


def detections(*rows, classes=()):
    table = np.float32(rows).reshape(-1, 6)
    return Detections(table[:, :4].copy(), table[:, 4].copy(), np.int64(table[:, 5]), classes)


@pytest.fixture
def network_finds(monkeypatch):
    return lambda *rows: monkeypatch.setattr(
        TorchNetwork, '__call__', lambda *_: [detections(*rows)]
    )


def test_an_object_gets_one_box_and_a_rider_keeps_the_bicycle(model, network_finds):
    one_object = [(0, 0, 20, 20, 0.9, 1), (1, 0, 20, 21, 0.8, 0), (0, 0, 20, 20, 0.4, 2)]
    rider_and_bicycle = [(40, 0, 60, 40, 0.7, 0), (40, 10, 60, 50, 0.5, 1)]  # IoU 0.6
    network_finds(*one_object, *rider_and_bicycle)
    assert Detector(model)(IMAGE).scores == pytest.approx([0.9, 0.7, 0.5])
    assert Detector(model, class_agnostic=True)(IMAGE).scores == pytest.approx([0.9, 0.7])
    for options in (dict(multi_label=True), dict(threshold='all')):
        assert Detector(model, **options)(IMAGE).scores == pytest.approx([0.9, 0.8, 0.7, 0.5, 0.4])


def test_a_box_under_its_threshold_hides_none_of_another_class(model, network_finds):
    network_finds((0, 0, 20, 20, 0.5, 0), (0, 0, 20, 20, 0.3, 1))
    assert Detector(model, class_agnostic=True)(IMAGE).names == ['dog']


def test_the_cap_counts_objects_that_reach_their_thresholds(model, network_finds):
    network_finds((0, 0, 9, 9, 0.55, 0), (20, 0, 29, 9, 0.4, 1), (20, 0, 29, 9, 0.35, 2))
    found = Detector(model, max_detections=1)(IMAGE)
    assert found.names == ['dog'] and not found.capped


def test_nms_iou_keeps_or_drops_neighbours(model, network_finds):
    network_finds((0, 0, 10, 10, 0.9, 1), (0, 0, 10, 6, 0.8, 1), (0, 7, 10, 10, 0.7, 1))
    kept = [len(Detector(model, nms_iou=iou)(IMAGE)) for iou in (0.2, None, 0.65)]
    assert kept == [1, 2, 3]


def test_unsure_boxes_are_other_objects_from_half_the_threshold_up(model, network_finds):
    sure, same_object = (0, 0, 9, 9, 0.25, 1), (0, 0, 9, 9, 0.55, 0)
    network_finds(sure, same_object, (20, 0, 29, 9, 0.35, 0), (40, 0, 49, 9, 0.29, 0))
    found = Detector(model)(IMAGE)
    assert found.scores == pytest.approx([0.25]) and found.unsure.scores == pytest.approx([0.35])


def test_a_result_prints_counts_and_converts_to_records():
    found = detections((1, 2.5, 30, 40, 0.9, 1), (5, 6, 7, 8, 0.25, 1), classes=['cat', 'dog'])
    assert str(found).splitlines() == [
        '2 detections: 2 dog',
        'class  score     x1     y1     x2     y2',
        'dog     0.90      1      2     30     40',
        'dog     0.25      5      6      7      8',
    ]
    assert found.counts == {'cat': 0, 'dog': 2}
    first = dict(category_name='dog', category_id=1, score=0.9, x1=1, y1=2.5, x2=30, y2=40)
    assert json.loads(json.dumps(found.to_records()))[0] == first
    assert repr(detections()) == '0 detections' and detections().to_records() == []
    assert repr(detections(*[(0, 0, 1, 1, 1, 0)] * 25)).endswith('and 15 more')


def test_a_result_draws_itself_from_any_kind_of_image(model, tmp_path, monkeypatch):
    detector = Detector(model)
    save_picture(tmp_path / 'a.png')
    monkeypatch.chdir(tmp_path)
    found = detector('a.png')
    monkeypatch.chdir('..')
    drawn = pickle.loads(pickle.dumps(found)).plot()
    assert isinstance(drawn, Image.Image) and drawn != found.select(slice(0)).plot()
    assert drawn != found.plot(hide_labels=True)
    assert drawn == detector(picture(0)).plot() == detector(Image.fromarray(picture(0))).plot()


def test_a_streams_results_hold_no_pixels(model):
    refs = []

    def frames():
        for seed in range(6):
            refs.append(weakref.ref(frame := picture(seed)))
            yield frame

    detector = Detector(model)
    results = list(detector.stream(frames()))
    assert len(results) == 6 and not any(ref() is not None for ref in refs)
    with pytest.raises(UserError, match=r'plot\(image\)'):
        results[0].plot()
    assert results[0].plot(picture(0)) == detector(picture(0)).plot()
