import onnxruntime
import pytest
import torch
from mmdet.models import RetinaHead
from mmdet.models.task_modules import AnchorGenerator, DeltaXYWHBBoxCoder
from mmengine import ConfigDict

from retina_plugin.toolkit.export.decode_graph import NO_LABEL, TOP_K, TopCandidates
from retina_plugin.toolkit.export.tracing import trace


@pytest.mark.parametrize('seed', range(3))
def test_equals_stock_decoding(seed):
    torch.manual_seed(seed)
    anchors = dict(strides=[(8, 4), (32, 32)], ratios=[0.5, 2], scales=[3], center_offset=0.5)
    coder = dict(target_means=(0.1, 0, -0.1, 0), target_stds=(0.1, 0.2, 1, 3), clip_border=False)
    head = RetinaHead(
        5,
        1,
        anchor_generator=dict(anchors, type=AnchorGenerator),
        bbox_coder=dict(coder, type=DeltaXYWHBBoxCoder),
        loss_cls=dict(type='mmdet.FocalLoss', use_sigmoid=True),
        loss_bbox=dict(type='mmdet.L1Loss'),
    )
    sizes = (7, 5), (1, 2)  # The second level has 20 scores, fewer than are asked for.
    logits, deltas = ([torch.randn(2, depth, *size) for size in sizes] for depth in (10, 8))
    grid = head.prior_generator
    decode = TopCandidates(
        grid.base_anchors, grid.strides, coder['target_means'], coder['target_stds'], 5, 30
    )
    boxes, scores, labels = decode(logits, deltas)

    metas, cfg = [dict(img_shape=(28, 40))] * 2, ConfigDict(nms_pre=30)
    stock = head.predict_by_feat(logits, deltas, batch_img_metas=metas, cfg=cfg, with_nms=False)
    for image, expected in enumerate(stock):
        torch.testing.assert_close(boxes[image, :50], expected.bboxes, atol=1e-3, rtol=1e-5)
        torch.testing.assert_close(scores[image, :50], expected.scores)
        assert labels[image].tolist() == expected.labels.tolist() + [NO_LABEL] * 10
    assert not scores[:, 50:].any() and not boxes[:, 50:].any()


class PixelsAsLogits(torch.nn.Module):
    def __init__(self, per_level):
        super().__init__()
        anchors = [torch.tensor([[0, 0, 8, 8]])]
        self.decode = TopCandidates(anchors, [(8, 8)], [0] * 4, [1] * 4, 3, per_level)

    def forward(self, images):
        deltas = torch.zeros(1, 4, *images.shape[2:])
        return self.decode([images], [deltas]).scores


def test_the_exported_scores_never_rise_though_the_runtimes_sigmoid_is_rough():
    """The passes of NMS rely on it."""
    logits = torch.linspace(-16, -12, 3 * 64 * 64).reshape(1, 3, 64, 64)
    file = trace(PixelsAsLogits(per_level=2 * TOP_K), ['scores'], (64, 64))

    (scores,) = onnxruntime.InferenceSession(file).run(None, dict(images=logits.numpy()))

    assert (scores[0, 1:] <= scores[0, :-1]).all()
    expected = logits.flatten().flip(0)[: 2 * TOP_K].sigmoid()
    assert scores[0] == pytest.approx(expected.numpy(), abs=3e-7)
