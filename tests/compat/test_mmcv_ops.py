"""These hold for the stand-in, and for a compiled mmcv where one is installed."""

import math

import pytest
import torch
from mmcv import ops
from torchvision.ops import sigmoid_focal_loss

from retina_plugin.compat import mmcv_ops
from retina_plugin.errors import UserError

BOXES = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 8], [20, 20, 30, 30]])  # IoU 0.8, and apart.
SCORES = torch.tensor([0.9, 0.8, 0.7])


def test_nms():
    assert ops.nms(BOXES, SCORES, 0.5)[1].tolist() == [0, 2]
    assert ops.nms(BOXES, SCORES, 0.81)[1].tolist() == [0, 1, 2]
    assert ops.nms(BOXES, SCORES, 0.81, offset=1)[1].tolist() == [0, 2]  # IoU 9/11


@pytest.mark.parametrize(
    ('method', 'decayed'),
    [('naive', []), ('linear', [0.8 * 0.2]), ('gaussian', [0.8 * math.exp(-0.64 / 0.5)])],
)
def test_soft_nms(method, decayed):
    dets, kept = ops.soft_nms(BOXES, SCORES, method=method)
    assert dets[:, 4].tolist() == pytest.approx([0.9, 0.7, *decayed])
    assert kept.tolist() == [0, 2, 1][: len(dets)]
    assert torch.equal(dets[:, :4], BOXES[kept])


def test_focal_ops_equal_torchvision():
    x, labels = torch.randn(20, 3, requires_grad=True), torch.randint(4, (20,))
    expected = sigmoid_focal_loss(x, torch.nn.functional.one_hot(labels, 4)[:, :3].float())
    value, grad = torch.empty(20, 3), torch.empty(20, 3)
    mmcv_ops.sigmoid_focal_loss_forward(x, labels, torch.empty(0), value, 2.0, 0.25)
    mmcv_ops.sigmoid_focal_loss_backward(x, labels, torch.empty(0), grad, 2.0, 0.25)
    torch.testing.assert_close((value, grad), (expected, *torch.autograd.grad(expected.sum(), x)))


def test_another_op_names_itself():
    import mmcv._ext as extension

    if hasattr(extension, '__file__'):
        pytest.skip('compiled mmcv has every op')
    with pytest.raises(UserError, match='roi_align_forward needs compiled mmcv'):
        ops.roi_align(torch.zeros(1, 1, 4, 4), torch.zeros(1, 5), 2)
