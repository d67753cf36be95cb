import json
import shutil
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers.deploy import (
    CLASSES,
    assert_same,
    lively_weights,
    picture,
    read_predictions,
    save_lively_model,
    save_picture,
    stock_config,
)
from helpers.engine import write_coco

from retina_plugin import Detections, Detector
from retina_plugin.commands.cli import main
from retina_plugin.config.catalog import load_config
from retina_plugin.errors import UserError
from retina_plugin.runtime.onnx_network import OnnxNetwork
from retina_plugin.toolkit.export import nms_graph
from retina_plugin.toolkit.export.check import check_graph
from retina_plugin.toolkit.predict.torch_network import TorchNetwork

pytestmark = pytest.mark.filterwarnings('ignore:The cap of')
IMAGES = [picture(0), picture(1, 70, 200), picture(2), picture(3, 333, 141)]


def export(checkpoint, out, *flags):
    return main(['export', str(checkpoint), '--out', str(out), *map(str, flags)])


def assert_agree(first, second):
    for found, expected in zip(first(IMAGES), second(IMAGES)):
        assert_same(found, expected)


@pytest.fixture(scope='module')
def folder(tmp_path_factory):
    """Holds model.pth and model.onnx."""
    folder = tmp_path_factory.mktemp('export')
    save_lively_model(folder / 'model.pth', thresholds={'cat': 0.25})
    assert export(folder / 'model.pth', folder / 'model.onnx') == 0
    return folder


def test_the_file_is_one_graph_of_standard_operators_that_describes_itself(folder):
    proto = onnx.load(folder / 'model.onnx')
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {''} and not proto.functions
    metadata = {entry.key: json.loads(entry.value) for entry in proto.metadata_props}
    assert metadata['classes'] == CLASSES and metadata['thresholds'] == {'cat': 0.25}
    assert metadata['resize'] == dict(scale=[96, 64], keep_ratio=True, interpolation='bilinear')


def test_onnx_runtime_alone_gives_the_detections(folder):
    session = onnxruntime.InferenceSession(
        folder / 'model.onnx', providers=['CPUExecutionProvider']
    )
    assert [each.shape for each in session.get_inputs()] == [['batch', 3, 'height', 'width']]
    images = [picture(seed, 96, 50) for seed in range(3)]
    batch = np.stack(images).transpose(0, 3, 1, 2).astype(np.float32)
    boxes, scores, labels = session.run(['boxes', 'scores', 'labels'], {'images': batch})
    assert boxes.shape == (3, 3840, 4)
    for row, found in enumerate(Detector(folder / 'model.pth', threshold='all')(images)):
        rows = Detections(boxes[row], np.abs(scores[row]), labels[row])
        assert_same(rows.select(rows.labels >= 0).best_first(), found)
        assert (np.diff(scores[row]) <= 0).all() and set(labels[row][scores[row] == 0]) == {-1}


@pytest.mark.parametrize('options', [{}, dict(threshold='all'), dict(max_detections=3, tile=64)])
def test_the_detector_gives_the_same_from_either_file(folder, options):
    assert_agree(*(Detector(folder / name, **options) for name in ('model.onnx', 'model.pth')))


def test_our_own_parts_export(tmp_path, tiny_config):
    cfg = load_config(tiny_config)
    cfg.model.bbox_head.num_classes = 3
    model = save_lively_model(tmp_path / 'model.pth', cfg)
    assert export(model, tmp_path / 'model.onnx') == 0
    assert_agree(*(Detector(each, threshold='all') for each in (tmp_path / 'model.onnx', model)))


def test_a_stock_checkpoint_with_group_norm_and_bgr_input_exports(tmp_path):
    cfg = stock_config(
        {
            'model.bbox_head.norm_cfg': dict(type='GN', num_groups=2),
            'model.bbox_head.bbox_coder.target_stds': [0.5, 0.5, 2, 2],
            'model.data_preprocessor': dict(bgr_to_rgb=False, pad_value=1, pad_size_divisor=64),
        }
    )
    config, checkpoint, out = tmp_path / 'c.py', tmp_path / 'zoo.pth', tmp_path / 'm.onnx'
    cfg.dump(config)
    torch.save(dict(state_dict=lively_weights(cfg.model)), checkpoint)
    assert (
        export(checkpoint, out, '--config', config, '--class-agnostic', '--max-detections', 9) == 0
    )
    options = dict(config=config, threshold='all', class_agnostic=True, max_detections=9)
    assert_agree(Detector(out, threshold='all'), Detector(checkpoint, **options))
    assert Detector(out)(IMAGES[0]).capped


def test_without_nms_the_options_stay_open(tmp_path, folder):
    assert export(folder / 'model.pth', tmp_path / 'raw.onnx', '--no-nms') == 0
    operators = {node.op_type for node in onnx.load(tmp_path / 'raw.onnx').graph.node}
    assert not operators & {'NonMaxSuppression', 'NonZero', 'If', 'Loop'}
    for options in ({}, dict(soft_nms=True, class_agnostic=True, threshold=0.02)):
        files = tmp_path / 'raw.onnx', folder / 'model.pth'
        assert_agree(*(Detector(file, **options) for file in files))


def test_a_model_whose_scores_all_tie_exports_and_finds_nothing(tmp_path, folder):
    content = torch.load(folder / 'model.pth')
    for name in ('retina_cls.weight', 'retina_reg.weight'):
        content['state_dict'][f'bbox_head.{name}'] *= 1e-7
    content['state_dict']['bbox_head.retina_cls.bias'].fill_(-4.6)
    torch.save(content, tmp_path / 'fresh.pth')
    assert export(tmp_path / 'fresh.pth', tmp_path / 'fresh.onnx') == 0
    arguments = [tmp_path / 'fresh.onnx', save_picture(tmp_path / 'a.png'), '--out', tmp_path]
    assert main(['predict', *map(str, arguments), '--threshold', 'all']) == 0
    assert read_predictions(tmp_path) == []


@pytest.mark.parametrize(
    ('constant', 'factor', 'message'),
    [
        ('retina_cls.bias', 1.01, 'the scores'),
        ('retina_reg.weight', 1.05, 'the boxes,'),
        ('iou', 1.2, 'NMS keeps'),
        ('iou', 0.8, 'NMS drops'),
        ('min_score', 18, 'lowest score'),
        ('same_object', 0.5, 'last step drops'),
        ('same_object', 1.3, 'last step keeps'),
        ('thresholds', 0.5, 'last step returns'),
        ('thresholds', 2, 'last step drops'),
    ],
)
def test_the_check_catches_a_wrong_graph(folder, constant, factor, message):
    proto = onnx.load(folder / 'model.onnx')
    (tensor,) = [each for each in proto.graph.initializer if each.name.endswith(constant)]
    wrong = onnx.numpy_helper.to_array(tensor) * np.float32(factor)
    tensor.CopyFrom(onnx.numpy_helper.from_array(wrong, tensor.name))
    network, settings = (
        TorchNetwork(folder / 'model.pth'),
        OnnxNetwork(folder / 'model.onnx').settings,
    )
    with pytest.raises(UserError, match=message):
        check_graph(proto.SerializeToString(), network, settings)


def test_a_failed_check_leaves_the_earlier_file(tmp_path, folder, monkeypatch, capsys):
    monkeypatch.setattr(nms_graph, 'same_object', lambda nms: 0.3)
    shutil.copy(folder / 'model.onnx', tmp_path)
    earlier = (tmp_path / 'model.onnx').read_bytes()
    assert export(folder / 'model.pth', tmp_path / 'model.onnx') == 1
    assert 'disagree' in capsys.readouterr().err
    assert (tmp_path / 'model.onnx').read_bytes() == earlier


@pytest.mark.parametrize(
    ('key', 'value', 'name'),
    [
        ('test_cfg.nms.type', 'soft_nms', 'soft_nms'),
        ('test_cfg.nms.offset', 1, 'offset'),
        ('test_cfg.min_bbox_size', 4, 'min_bbox_size'),
        ('bbox_head.bbox_coder.add_ctr_clamp', True, 'add_ctr_clamp'),
        ('bbox_head.bbox_coder.type', 'LegacyDeltaXYWHBBoxCoder', 'LegacyDeltaXYWHBBoxCoder'),
        ('bbox_head.anchor_generator.type', 'LegacyAnchorGenerator', 'LegacyAnchorGenerator'),
    ],
)
def test_what_the_graph_cannot_follow_is_refused_by_name(tmp_path, capsys, key, value, name):
    model = save_lively_model(tmp_path / 'model.pth', stock_config({f'model.{key}': value}))
    assert export(model, tmp_path / 'model.onnx') == 1
    assert name in capsys.readouterr().err and not (tmp_path / 'model.onnx').exists()


@pytest.mark.parametrize(
    'options',
    [
        dict(soft_nms=True),
        dict(class_agnostic=True),
        dict(threshold=0.01),
        dict(max_detections=3841),
    ],
)
def test_options_that_the_graph_has_settled_are_refused(folder, options):
    with pytest.raises(UserError, match='--no-nms'):
        Detector(folder / 'model.onnx', **options)


def test_the_checkpoint_is_never_the_output(folder, capsys):
    assert export(folder / 'model.pth', folder / 'model.pth') == 1
    assert '.onnx' in capsys.readouterr().err


def test_a_missing_extra_says_how_to_install_it(tmp_path, folder, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, 'onnxruntime', None)
    assert export(folder / 'model.pth', tmp_path / 'model.onnx') == 1
    assert 'pip install' in capsys.readouterr().err


@pytest.mark.parametrize(
    ('key', 'value', 'message'),
    [
        ('retina_format', '5', 'Upgrade'),
        ('reading', '{"size": 1, "resize": 2}', 'damaged'),
        ('classes', '__import__("os").mkdir("ran")', 'damaged'),
        ('classes', '"cat"', 'damaged'),
        ('classes', '["cat"]', 'too few classes'),
        ('decoding', '{"soft": "mkdir"}', 'mkdir'),
        ('decoding', '{"iou": "0.5"}', 'iou'),
        ('resize', '{"scale": [99999, 99999], "keep_ratio": false}', '16384'),
    ],
)
def test_metadata_is_only_data(tmp_path, folder, monkeypatch, key, value, message):
    monkeypatch.chdir(tmp_path)
    proto = onnx.load(folder / 'model.onnx')
    next(entry for entry in proto.metadata_props if entry.key == key).value = value
    onnx.save(proto, 'model.onnx')
    with pytest.raises(UserError, match=message):
        Detector('model.onnx')(IMAGES[0])
    assert not (tmp_path / 'ran').exists()


def test_a_damaged_file_is_named(tmp_path, folder):
    (tmp_path / 'cut.onnx').write_bytes((folder / 'model.onnx').read_bytes()[:5000])
    for name in ('cut.onnx', 'absent.onnx'):
        with pytest.raises(UserError, match=name):
            Detector(tmp_path / name)


@pytest.mark.parametrize(
    'words', ['train --data DATA --load-from', 'analyze --data DATA', 'import --out other.pth']
)
def test_what_needs_the_weights_asks_for_the_model_file(
    folder, tmp_path, monkeypatch, capsys, words
):
    monkeypatch.chdir(tmp_path)
    data = str(write_coco(tmp_path / 'data', dict(train=2, val=1)))
    given = [data if word == 'DATA' else word for word in words.split()]
    assert main([*given, str(folder / 'model.onnx')]) == 1
    assert 'Give the model.pth' in capsys.readouterr().err
