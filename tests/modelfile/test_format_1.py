"""Files in format 1 open whole. `helpers.format_1` spells them out."""

import copy
import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from helpers.deploy import picture
from helpers.engine import CLASSES, Mishap, Project, read
from helpers.format_1 import GRAPH, METADATA, MODEL, PIPELINE, checkpoint, model_file, rate_after
from mmdet.apis import inference_detector, init_detector
from mmengine import Config

from retina_plugin import Detector
from retina_plugin.modelfile.file import load_model, save_model


@pytest.mark.parametrize('content', [model_file, checkpoint])
def test_it_detects_what_mmdetection_does_with_the_same_file(content, tmp_path):
    torch.save(content(), path := tmp_path / 'old.pth')
    steps = [step for step in PIPELINE if step['type'] != 'LoadAnnotations']
    cfg = Config(dict(model=MODEL, test_dataloader=dict(dataset=dict(pipeline=steps))))
    stock, image = init_detector(cfg, str(path), 'random', 'cpu'), picture(0, 128, 96)
    expected = inference_detector(stock, image[..., ::-1]).pred_instances
    found = Detector(path, threshold='all', device='cpu')(image)
    assert found.names == [CLASSES[label] for label in expected.labels] and len(found) > 20
    np.testing.assert_allclose(found.boxes, expected.bboxes, atol=0.01)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-5)


def test_a_model_file_is_saved_again_whole_in_the_newest_format(tmp_path):
    old = model_file()
    torch.save(old, tmp_path / 'old.pth')
    save_model(tmp_path / 'new.pth', load_model(tmp_path / 'old.pth'))
    new = read(tmp_path / 'new.pth')
    torch.testing.assert_close(new.pop('state_dict'), old.pop('state_dict'), rtol=0, atol=0)
    assert new == old | dict(format_version=4, seen=None)


def test_a_checkpoint_resumes_where_it_was(tmp_path):
    torch.save(checkpoint(), tmp_path / 'epoch_2.pth')
    assert Project(tmp_path / 'project').train(tmp_path, '--resume') == 0
    assert [rate for _, rate, _ in Mishap.seen] == pytest.approx(
        list(map(rate_after, range(8, 12)))
    )
    last = read(tmp_path / 'epoch_3.pth')
    assert last['optimizer']['state'][0]['step'] == last['ema_state_dict']['steps'] == 12
    assert last['meta']['plan'] == checkpoint()['meta']['plan']


def test_an_onnx_file_keeps_its_classes_thresholds_and_size(tmp_path):
    graph = onnx.parser.parse_model(GRAPH)
    onnx.helper.set_model_props(graph, METADATA)
    onnx.save(graph, tmp_path / 'old.onnx')
    found = Detector(tmp_path / 'old.onnx', device='cpu')(picture(0, 128, 96))
    assert (found.names, found.scores.tolist()) == (['owl'], [0.75])
    assert found.boxes.tolist() == [[8, 16, 40, 48]]


def test_settings_that_are_gone_or_changed_their_default_are_migrated(tmp_path):
    old = copy.deepcopy(model_file())
    old['config']['model']['bbox_head'].update(sampled_backward=64, label_smoothing=0.1)
    torch.save(old, tmp_path / 'old.pth')
    head = load_model(tmp_path / 'old.pth').config['model']['bbox_head']
    assert 'sampled_backward' not in head and head['loss_cls']['quality'] is False


def test_a_threshold_from_under_the_cap_is_lowered_once_in_either_file(tmp_path):
    thresholds = {'cat': 0.95, 'dog': 0.6, 'owl': 0.25}
    torch.save(model_file() | dict(thresholds=thresholds), tmp_path / 'old.pth')
    graph = onnx.parser.parse_model(GRAPH)
    onnx.helper.set_model_props(graph, METADATA | dict(thresholds=json.dumps(thresholds)))
    onnx.save(graph, tmp_path / 'old.onnx')
    for name in ('old.pth', 'old.onnx'):
        with pytest.warns(UserWarning, match=r"for \['cat', 'dog'\].*\['cat'\] are lowered"):
            assert Detector(tmp_path / name).thresholds == thresholds | {'cat': 0.5}
    with pytest.warns(UserWarning, match='older model'):
        file = load_model(tmp_path / 'old.pth')
    save_model(tmp_path / 'new.pth', replace(file, thresholds=thresholds))
    assert Detector(tmp_path / 'new.pth').thresholds == thresholds
