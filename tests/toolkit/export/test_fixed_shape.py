import cv2
import numpy as np
import onnx
import pytest
from helpers.deploy import assert_same, picture, save_lively_model, stock_config

from retina_plugin import Detector, export
from retina_plugin.errors import UserError

pytestmark = pytest.mark.filterwarnings('ignore:The cap of')


def sizes(value):
    return [side.dim_value for side in value.type.tensor_type.shape.dim]


def test_images_of_the_shapes_proportions_give_pytorchs_detections(model):
    images = [picture(0, 192, 128), picture(1, 300, 200)]
    fixed, expected = (
        Detector(file, threshold='all')(images) for file in (model.with_name('fixed.onnx'), model)
    )
    list(map(assert_same, fixed, expected))


def test_without_nms_every_shape_is_known_and_padding_is_as_in_training(tmp_path):
    prepare = dict(bgr_to_rgb=False, pad_value=1)
    cfg = stock_config({'model.data_preprocessor': prepare, 'model.test_cfg.nms_pre': 1000})
    model = save_lively_model(tmp_path / 'model.pth', cfg)
    exported = export(model, tmp_path / 'm.onnx', shape=[64, 96], no_nms=True)
    assert str(exported).endswith('for one image 64 high and 96 wide')
    graph = onnx.shape_inference.infer_shapes(onnx.load(exported.path), data_prop=True).graph
    assert sizes(graph.input[0]) == [1, 3, 64, 96] and sizes(graph.output[0]) == [1, 38_400, 4]
    assert not {node.op_type for node in graph.node} & {'Shape', 'NonMaxSuppression', 'If'}
    assert all(all(sizes(each)) for each in graph.value_info)
    image = picture(0, 200, 150)  # Resized to 85 x 64, which PyTorch pads to 96 x 64 too.
    assert_same(*(Detector(file, threshold='all')(image) for file in (exported, model)))


def test_an_image_that_does_not_fit_is_shrunk_and_its_boxes_scaled_back(model):
    detector = Detector(model.with_name('fixed.onnx'), threshold='all')
    upright = picture(0, 128, 256)
    found, small = detector(upright), detector(cv2.resize(upright, (32, 64)))
    np.testing.assert_allclose(found.boxes, small.boxes * 4, atol=0.01)
    assert len(found) and (found.boxes <= [128, 256, 128, 256]).all()
    assert (found.boxes[:, 2:] > found.boxes[:, :2]).all()


def test_a_shape_far_from_the_trained_size_is_warned_of(tmp_path, model):
    exported = export(model, tmp_path / 'small.onnx', shape=(32, 48))
    assert 'WARNING: The model works on images of 64 x 96, so this shape shrinks' in str(exported)


@pytest.mark.parametrize('shape', [64, (64,), (64, 0), (64, 99999), (64, 64.5), '64', (1, 64, 64)])
def test_a_bad_shape_is_refused(tmp_path, model, shape):
    with pytest.raises(UserError, match='a height and a width'):
        export(model, tmp_path / 'model.onnx', shape=shape)
