import torch
from mmdet.models.task_modules import DeltaXYWHBBoxCoder
from torchvision.ops import generalized_box_iou

from retina_plugin.benchmarking.synthetic import random_boxes
from retina_plugin.ops import box_deltas

MEANS, STDS = (0.0, 0.1, 0.0, -0.1), (0.1, 0.1, 0.2, 0.2)


def test_decoding_is_stocks_also_where_it_clips():
    anchors, deltas = random_boxes(50, (200, 300), torch.default_generator), 15 * torch.randn(50, 4)
    expected = DeltaXYWHBBoxCoder(MEANS, STDS).decode(anchors, deltas)
    torch.testing.assert_close(box_deltas.decode(anchors, deltas, MEANS, STDS), expected)


def test_giou_is_torchvisions():
    first, second = random_boxes(100, (200, 300), torch.default_generator).chunk(2)
    expected = generalized_box_iou(first, second).diagonal()
    torch.testing.assert_close(box_deltas.pair_areas(first, second).giou(1e-6), expected)
