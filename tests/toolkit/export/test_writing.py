import shutil

import pytest
import torch

from retina_plugin import Detector, export
from retina_plugin.errors import UserError


def test_a_strangers_file_and_the_input_are_left_alone(tmp_path, model):
    (tmp_path / 'theirs.onnx').write_text('theirs')
    (tmp_path / 'link.onnx').symlink_to(model)
    for name, message in (('theirs.onnx', 'did not write it'), ('link.onnx', 'is an input')):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(UserError, match=message):
            export(model, tmp_path / name)
        assert (tmp_path / name).read_bytes() == before


def test_an_export_that_was_copied_here_is_moved_aside(tmp_path, model):
    out = shutil.copy(model.with_name('model.onnx'), tmp_path)
    assert Detector(export(model, out, max_detections=7)).max_detections == 7
    (kept,) = tmp_path.glob('earlier_*/model.onnx')
    assert kept.read_bytes() == model.with_name('model.onnx').read_bytes()


def test_a_torch_without_the_exporter_is_named(tmp_path, model, monkeypatch):
    monkeypatch.setattr(torch.onnx, 'export', lambda model, args, f, **kwargs: None)
    with pytest.raises(UserError, match='no longer has the TorchScript ONNX exporter'):
        export(model, tmp_path / 'model.onnx')
