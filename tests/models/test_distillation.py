import numpy as np
import pytest
import torch
from mmdet.models import DetDataPreprocessor
from mmdet.models.losses import QualityFocalLoss
from torchvision.ops import generalized_box_iou_loss

from retina_plugin.models import PriorRetinaHead
from retina_plugin.models.extra import distillation


def head(ratios=(1.0,), stds=(1.0,) * 4, scale=4):
    anchors = dict(type='AnchorGenerator', scales=[scale], ratios=ratios, strides=[8, 16])
    coder = dict(type='DeltaXYWHBBoxCoder', target_stds=stds)
    parts = dict(anchor_generator=anchors, bbox_coder=coder, loss_cls=dict(type='CutoffFocalLoss'))
    return PriorRetinaHead(3, 4, feat_channels=4, stacked_convs=1, **parts)


def test_the_teacher_sees_what_its_own_preprocessor_would_give():
    ours = DetDataPreprocessor(mean=[1, 2, 3], std=[4, 5, 6], bgr_to_rgb=True)
    image = torch.randint(256, (3, 40, 50))
    for settings in (dict(mean=[9, 7, 5], std=[2, 3, 1], pad_size_divisor=32), {}):
        theirs = DetDataPreprocessor(**settings)
        given, expected = (each(dict(inputs=[image]))['inputs'] for each in (ours, theirs))
        torch.testing.assert_close(
            distillation.renormalise_for_teacher(theirs, ours, given), expected
        )


def test_maps_are_paired_by_stride_and_compared_by_correlation():
    ours = [torch.randn(2, 3, side, side) for side in (5, 3)]  # Of 40 px, at strides 8 and 16.
    theirs = [torch.randn(2, 4, side, side) for side in (16, 8, 4, 2)]  # Of 64 px, from stride 4.
    expected = sum(
        1 - np.corrcoef(own[:, c].flatten(), other[:, c, :side, :side].flatten())[0, 1]
        for own, other, side in zip(ours, theirs[1:], (5, 3))
        for c in range(3)
    )
    found = distillation.feature_loss(distillation.paired_maps(ours, theirs, 40, 64))
    assert found.item() == pytest.approx(expected / 3, abs=1e-5)


def test_a_map_of_one_cell_has_a_finite_gradient():
    own = torch.randn(1, 3, 1, 1, requires_grad=True)
    distillation.feature_loss([(own, torch.randn(1, 3, 1, 1))]).backward()
    assert own.grad.isfinite().all()


def test_outputs_are_compared_class_for_class_and_as_boxes():
    student, teacher, order = head(), head(stds=(0.5,) * 4, scale=5), torch.tensor([2, 0, 1])
    assert distillation.share_anchors(student, teacher)
    assert not distillation.share_anchors(student, head(ratios=(2.0,)))
    ours, theirs = (
        [[torch.randn(2, width, side, side) for side in (4, 2)] for width in (3, 4)]
        for _ in range(2)
    )
    of_class, of_box = distillation.output_losses(student, ours, teacher, theirs, order)

    def rows(maps):
        return torch.cat([each.permute(0, 2, 3, 1).flatten(1, 2) for each in maps], 1).flatten(0, 1)

    scores = rows(theirs[0]).sigmoid()[:, order]
    weights = scores.amax(dim=1) ** 2
    stock = QualityFocalLoss(reduction='sum')(rows(ours[0]), scores)
    torch.testing.assert_close(of_class, stock / weights.sum())
    boxes = []
    for one, given in ((student, ours), (teacher, theirs)):
        anchors = torch.cat(one.prior_generator.grid_priors([(4, 4), (2, 2)], device='cpu') * 2)
        boxes.append(one.bbox_coder.decode(anchors, rows(given[1])))
    expected = 2 * (generalized_box_iou_loss(*boxes) * weights).sum() / weights.sum()
    torch.testing.assert_close(of_box, expected)
