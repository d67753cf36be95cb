"""Predicting with an ONNX file loads no large library that it does not use."""

import subprocess
import sys
from pathlib import Path

import onnx
from helpers.deploy import read_predictions, save_picture
from helpers.format_1 import GRAPH, METADATA

LARGE = {'torch', 'mmengine', 'mmcv', 'mmdet', 'scipy', 'matplotlib', 'rasterio', 'shapely', 'onnx'}
SCRIPT = """
import sys
import retina_plugin
from retina_plugin.commands.cli import main

model, photo, out = sys.argv[1:]
assert main(['predict', model, photo, '--out', out]) == 0
assert retina_plugin.Detector(model)(photo).names == ['owl']
print(*sys.modules)
"""


def test_the_command_and_the_detector_run_without_them(tmp_path):
    graph = onnx.parser.parse_model(GRAPH)
    onnx.helper.set_model_props(graph, METADATA)
    onnx.save(graph, tmp_path / 'model.onnx')
    words = tmp_path / 'model.onnx', save_picture(tmp_path / 'a.jpg'), tmp_path / 'out'
    command = [sys.executable, '-c', SCRIPT, *words]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not LARGE & set(done.stdout.splitlines()[-1].split())
    assert len(read_predictions(tmp_path / 'out')) == 1
