import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers.datasets import write_coco
from helpers.deploy import CLASSES, save_picture
from PIL import Image

from retina_plugin import Detector, evaluate, export
from retina_plugin.commands.cli import main
from retina_plugin.errors import UserError
from retina_plugin.runtime.onnx_network import INPUT, as_batch
from retina_plugin.toolkit.export import trial
from retina_plugin.toolkit.export.quantising import quantise, rounded
from retina_plugin.toolkit.export.result import Measured, int8_warnings
from retina_plugin.toolkit.export.tracing import trace

pytestmark = pytest.mark.filterwarnings('ignore:The cap of')
SIZE = (96, 64)


@pytest.fixture(scope='module')
def data(tmp_path_factory, model):
    """Pictures labelled with what the float model finds in them, so its AP is near 100."""
    root, detector = tmp_path_factory.mktemp('data'), Detector(model, threshold='all')
    seeds, scenes = {'train': range(6), 'val': range(6, 9)}, {'train': {}, 'val': {}}
    for split, scene in scenes.items():
        for seed in seeds[split]:
            found = detector(save_picture(root / 'all' / f'{seed}.jpg', seed, *SIZE))
            rows = zip(found.labels, found.boxes.tolist(), found.scores)
            scene[str(seed)] = [(CLASSES[label], *box) for label, box, score in rows if score > 0.3]
    write_coco(root / 'coco', scenes, CLASSES, SIZE)
    for path in (root / 'coco').rglob('*.jpg'):
        (root / 'all' / path.name).replace(path)
    return root / 'coco'


@pytest.fixture(scope='module')
def exported(tmp_path_factory, model, data):
    return export(model, tmp_path_factory.mktemp('int8') / 'm.onnx', int8=True, data=data)


def test_both_files_are_scored_as_retina_test_scores_them(tmp_path, model, data, exported):
    files = (model.with_name('model.onnx'), exported.float32), (exported.path, exported.int8)
    for path, measured in files:
        scored = evaluate(path, data=data, split='val', work_dir=tmp_path)
        assert measured.ap == pytest.approx(100 * scored.metrics['coco/bbox_mAP'])
        assert measured.size == path.stat().st_size
        assert f'{measured.ap:.1f}' in str(exported)
        assert f'{measured.milliseconds:.1f} ms' in str(exported)
    assert 'TensorRT refuses its zero points' in str(exported)
    # Random weights amplify rounding. A wrong scale or zero point would leave nothing.
    assert exported.float32.ap > 90 and exported.int8.ap > 50


def test_weights_are_integers_that_cannot_saturate_without_vnni(exported):
    proto = onnx.load(exported.path)
    onnx.checker.check_model(proto)
    assert {node.domain for node in proto.graph.node} == {''}
    assert {entry.key: json.loads(entry.value) for entry in proto.metadata_props}[
        'classes'
    ] == CLASSES
    arrays = {each.name: onnx.numpy_helper.to_array(each) for each in proto.graph.initializer}
    kernels = {name: array for name, array in arrays.items() if array.ndim == 4 and array.size > 3}
    floats = {name for name, array in kernels.items() if array.dtype != np.int8}
    assert floats == {'model.bbox_head.retina_cls.weight', 'model.bbox_head.retina_reg.weight'}
    largest = max(np.abs(kernels[name].astype(int)).max() for name in set(kernels) - floats)
    assert 2**14 < 2 * 255 * largest < 2**15


def test_it_calibrates_on_training_images_and_a_loss_is_loud(
    tmp_path, model, data, monkeypatch, capsys
):
    seen, quantise = [], trial.quantise

    def badly(file, images):
        seen.extend(images)
        return quantise(file, [np.full_like(seen[0], 115)])

    monkeypatch.setattr(trial, 'quantise', badly)
    flags = ['--out', tmp_path / 'm.onnx', '--int8', '--data', data, '--shape', 64, 96]
    assert main(['export', str(model), *map(str, flags)]) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith('WARNING: THE INT8 FILE LOSES')
    training = [np.asarray(Image.open(path)) for path in (data / 'train2017').iterdir()]
    assert sorted(each.sum() for each in seen) == sorted(each.sum() for each in training)


@pytest.mark.parametrize(
    ('ap', 'time', 'words'), [(49.1, 5, []), (48.9, 5, ['LOSES 1.1 AP']), (51, 11, ['no faster'])]
)
def test_warnings_start_at_one_ap_or_no_gain_in_speed(ap, time, words):
    texts = int8_warnings(Measured(50, 10, 4), Measured(ap, time, 1))
    assert len(texts) == len(words) and all(map(str.__contains__, texts, words))


def test_int8_and_data_go_together_and_the_data_must_suit_the_model(tmp_path, model, data):
    other = write_coco(tmp_path / 'other', {'train': {'a': [('ant', 1, 1, 30, 30)]}}, ['ant'])
    for options, message in (
        (dict(int8=True), '--data'),
        (dict(data=data), '--int8'),
        (dict(int8=True, data=tmp_path / 'absent'), 'absent'),
        (dict(int8=True, data=other), 'ant'),
    ):
        with pytest.raises(UserError, match=message):
            export(model, tmp_path / 'out' / 'm.onnx', **options)
    assert not (tmp_path / 'out').exists()


def test_rounding_keeps_each_kernels_sum_to_half_a_step():
    weight = np.random.default_rng(0).normal(size=(5, 40, 3, 3)).astype(np.float32)
    weight[4] = 0
    found, step = rounded(weight), np.abs(weight[:4]).max(axis=(1, 2, 3), keepdims=True) / 64
    steps, errors = found[:4] / step, (found - weight)[:4] / step
    np.testing.assert_allclose(steps, steps.round(), atol=1e-4)
    np.testing.assert_allclose(np.abs(steps).max(axis=(1, 2, 3)), 64, atol=1e-4)
    assert np.abs(errors).max() < 1 and np.abs(errors.sum(axis=(2, 3))).max() < 0.501
    assert not found[4].any()


def test_a_relu6_gets_its_own_range_and_not_its_inputs(capfd):
    """One channel is far below 0 before the ReLU6. Steps that spanned it would hide the other."""
    first = torch.nn.Conv2d(3, 2, 1)
    first.weight.data = torch.full((2, 3, 1, 1), 2 / 255)
    first.bias.data = torch.tensor([0.0, -1000.0])
    second = torch.nn.Conv2d(2, 1, 1, bias=False)
    torch.nn.init.ones_(second.weight)
    network = torch.nn.Sequential(first, torch.nn.ReLU6(), second)
    image = np.linspace(0, 255, 16 * 16 * 3).reshape(16, 16, 3).astype(np.uint8)

    file = quantise(trace(network, ['sum'], (16, 16)), [image])
    (found,) = onnxruntime.InferenceSession(file).run(None, {INPUT: as_batch([image])})

    assert found[0, 0] == pytest.approx(image.sum(axis=2) * 2 / 255, abs=0.1)
    assert not capfd.readouterr().err  # ONNX Runtime would warn of the limits that are left over.


class TwoLinearLayers(torch.nn.Module):
    """The first reads the pixels, and the second reads them with one value made huge."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 3, 1)
        self.conv.weight.data = torch.eye(3)[:, :, None, None]
        self.conv.bias.data.zero_()
        self.ordinary = torch.nn.Linear(64, 1, bias=False)
        self.spiked = torch.nn.Linear(64, 1, bias=False)
        self.spiked.weight.data = torch.ones(1, 64)
        self.spiked.weight.data[0, 0] = 0  # So that the sum leaves out the huge value.
        self.spike = torch.zeros(3, 64, 64)
        self.spike[0, 0, 0] = 50_000

    def forward(self, images):
        pixels = self.conv(images)
        return self.ordinary(pixels), self.spiked(pixels + self.spike)


def test_a_linear_layer_whose_input_has_outliers_stays_in_float():
    image = np.random.default_rng(0).integers(0, 90, (64, 64, 3), np.uint8)
    file = quantise(trace(TwoLinearLayers(), ['ordinary', 'spiked'], (64, 64)), [image])

    _, found = onnxruntime.InferenceSession(file).run(None, {INPUT: as_batch([image])})
    operators = [node.op_type for node in onnx.load_from_string(file).graph.node]

    assert operators.count('MatMulInteger') == operators.count('MatMul') == 1
    assert found[0, :, :, 0] == pytest.approx(image[:, 1:].sum(axis=1).T, rel=0.01)
