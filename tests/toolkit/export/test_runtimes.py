"""Exported files, run with none of our code."""

import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers.deploy import (
    CLASSES,
    assert_same,
    picture,
    save_lively_model,
    save_picture,
    stock_config,
)

from retina_plugin import Detections, Detector, export
from retina_plugin.runtime.images.resizing import ResizeRule, resize

pytestmark = pytest.mark.filterwarnings('ignore:The cap of')
MANUAL = Path(__file__).parents[3] / 'docs' / 'export.md'
# Importing a name that maps to None fails, as if it were not installed.
WITHOUT = (
    "import sys; sys.modules.update(dict.fromkeys(['retina_plugin', 'torch', 'mmcv', 'onnx']))"
)


def run_example(folder):
    example = MANUAL.read_text(encoding='utf-8').split('## Run the file')[1].split('```')[1]
    command = [sys.executable, '-I', '-c', WITHOUT + example.removeprefix('python')]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ('name', 'size', 'reference'),
    [
        ('model.onnx', (203, 150), 'model.pth'),
        ('fixed.onnx', (300, 200), 'model.pth'),
        ('fixed.onnx', (150, 203), 'fixed.onnx'),
    ],
)
def test_the_manuals_example_gives_predicts_boxes_in_order(tmp_path, model, name, size, reference):
    shutil.copy(model.with_name(name), tmp_path / 'model.onnx')
    photo = save_picture(tmp_path / 'street.jpg', 0, *size)
    names, scores, boxes = zip(*map(json.loads, run_example(tmp_path).stdout.splitlines()))
    expected = Detector(model.with_name(reference))(photo)
    assert list(names) == expected.names
    np.testing.assert_allclose(scores, expected.scores, atol=1e-4)
    np.testing.assert_allclose(boxes, expected.boxes, atol=0.02)


def test_the_manuals_example_and_export_say_that_tiles_need_a_bundle(tmp_path):
    cfg = stock_config({'model_input': dict(tile=64)})
    exported = export(save_lively_model(tmp_path / 'model.pth', cfg), tmp_path / 'model.onnx')
    done = run_example(tmp_path)
    assert done.returncode == 1 and 'Traceback' not in done.stderr
    for text in (done.stderr, str(exported)):
        assert 'by tiles of 64 px' in text and '--bundle' in text


def test_a_program_that_applies_the_thresholds_itself_gets_predicts_boxes(model):
    session = onnxruntime.InferenceSession(model.with_name('model.onnx'))
    image = picture(0, 96, 64)
    outputs = session.run(None, {'images': np.float32(image.transpose(2, 0, 1)[None])})
    rows = Detections(*(output[0] for output in outputs), CLASSES)
    thresholds = [0.25 if name == 'cat' else 0.3 for name in rows.names]
    assert_same(
        rows.select((rows.labels >= 0) & (rows.scores >= thresholds)), Detector(model)(image)
    )


@pytest.mark.parametrize('size', [(31, 17), (96, 72), (300, 211)])
def test_the_manuals_formula_for_resizing_is_within_one_grey_level(size):
    image = picture(0, 192, 144)
    values = image.astype(float)
    for axis, length in ((1, size[0]), (0, size[1])):
        own = values.shape[axis]
        places = (np.arange(length) + 0.5) * own / length - 0.5
        values = np.apply_along_axis(partial(np.interp, places, np.arange(own)), axis, values)
    resized = resize(image, ResizeRule(size, keep_ratio=False))
    assert np.abs(resized - values.round()).max() <= 1


@pytest.mark.parametrize(
    ('name', 'count', 'size'), [('model.onnx', 2, (50, 96)), ('fixed.onnx', 1, (96, 64))]
)
@pytest.mark.parametrize('kind', ['model', 'voting_model'])
def test_openvino_gives_pytorchs_detections(request, kind, monkeypatch, name, count, size):
    model = request.getfixturevalue(kind)
    # OpenVINO's converter reports each import to Intel. Its runtime works without the converter.
    monkeypatch.setitem(sys.modules, 'openvino.tools.ovc', None)
    openvino = pytest.importorskip('openvino')
    assert 'openvino_telemetry' not in sys.modules
    options = {'INFERENCE_PRECISION_HINT': 'f32', 'INFERENCE_NUM_THREADS': 1}
    compiled = openvino.Core().compile_model(model.with_name(name), 'CPU', options)
    images = [picture(seed, *size) for seed in range(count)]
    outputs = compiled(np.stack(images).transpose(0, 3, 1, 2).astype(np.float32))
    for row, expected in enumerate(Detector(model)(images)):
        found = Detections(*(outputs[key][row] for key in ('boxes', 'scores', 'labels')))
        assert_same(found.select(found.scores > 0), expected)
