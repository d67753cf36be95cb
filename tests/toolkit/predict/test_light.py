"""Predicting with an ONNX file loads only the libraries that the job uses."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers.deploy import read_predictions, save_lively_model, save_picture

import retina_plugin as rp

HEAVY = {
    *('torch', 'mmengine', 'mmcv', 'mmdet', 'onnx', 'pycocotools', 'scipy', 'matplotlib'),
    *('rasterio', 'shapely', 'tifffile', 'av', 'supervision', 'trackers'),
}
PROGRAM = """
import json, sys
from retina_plugin.commands.cli import main

assert main(sys.argv[1:]) == 0
print(json.dumps(list(sys.modules)))
"""


def test_a_photo_with_tables_pictures_and_crops_needs_no_heavy_library(tmp_path):
    pytest.importorskip('onnxruntime')
    model = save_lively_model(tmp_path / 'model.pth', classes=['cat', 'dog', 'bird'])
    rp.export(model, out=tmp_path / 'model.onnx')
    photo = save_picture(tmp_path / 'a.jpg')
    words = ['predict', tmp_path / 'model.onnx', photo, '--out', tmp_path / 'out']
    command = [sys.executable, '-c', PROGRAM, *words, '--counts', '--csv', '--crops']
    printed = subprocess.check_output(command, cwd=Path(rp.__file__).parents[1], text=True)
    assert not HEAVY & set(json.loads(printed.splitlines()[-1]))
    assert read_predictions(tmp_path / 'out') and (tmp_path / 'out/drawn/a.jpg').exists()
