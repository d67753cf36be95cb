import pytest
from helpers.deploy import save_lively_model, stock_config

from retina_plugin import export


def with_exports(path, cfg=None):
    save_lively_model(path, cfg, thresholds={'cat': 0.25})
    export(path, path.with_name('model.onnx'))
    export(path, path.with_name('fixed.onnx'), shape=(64, 96))
    return path


@pytest.fixture(scope='package')
def model(tmp_path_factory):
    """A model.pth for images of up to 96 x 64, with model.onnx and fixed.onnx beside it."""
    return with_exports(tmp_path_factory.mktemp('export') / 'model.pth')


@pytest.fixture(scope='package')
def voting_model(tmp_path_factory):
    """The same, with a head that votes."""
    path = tmp_path_factory.mktemp('voting') / 'model.pth'
    cfg = stock_config({'model.bbox_head': dict(type='PriorRetinaHead', voting=True)})
    return with_exports(path, cfg)
