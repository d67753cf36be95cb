"""Exported files, run with none of our code."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers.deploy import CLASSES, assert_same, picture, save_picture

from retina_plugin import Detections, Detector

pytestmark = pytest.mark.filterwarnings('ignore:The cap of')
MANUAL = Path(__file__).parents[3] / 'docs' / 'export.md'
# Importing a name that maps to None fails, as if it were not installed.
WITHOUT = (
    "import sys; sys.modules.update(dict.fromkeys(['retina_plugin', 'torch', 'mmcv', 'onnx']))"
)


@pytest.mark.parametrize(
    ('name', 'size', 'reference'),
    [
        ('model.onnx', (203, 150), 'model.pth'),
        ('fixed.onnx', (203, 150), 'fixed.onnx'),
        ('fixed.onnx', (150, 203), 'fixed.onnx'),
    ],
)
def test_the_manuals_example_needs_only_onnx_runtime(tmp_path, model, name, size, reference):
    example = MANUAL.read_text(encoding='utf-8').split('## Run the file')[1].split('```')[1]
    shutil.copy(model.with_name(name), tmp_path / 'model.onnx')
    photo = save_picture(tmp_path / 'street.jpg', 0, *size)
    command = [sys.executable, '-I', '-c', WITHOUT + example.removeprefix('python')]
    printed = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout
    names, scores, boxes = zip(*map(json.loads, printed.splitlines()))
    found = Detections(*map(np.array, (boxes, scores, list(map(CLASSES.index, names)))))
    assert_same(found, Detector(model.with_name(reference), multi_label=True)(photo))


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
    for row, expected in enumerate(Detector(model, threshold='all')(images)):
        found = Detections(*(outputs[key][row] for key in ('boxes', 'scores', 'labels')))
        assert_same(found.select(found.labels >= 0), expected)
