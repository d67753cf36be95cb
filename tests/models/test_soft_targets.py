"""Whatever makes a soft target, the loss is least where the score equals it."""

import pytest
import torch
import torch.nn.functional as F
from helpers.formula import formula
from helpers.heads import assert_same, make_head
from helpers.squares import train
from mmengine.structures import InstanceData
from torch import nn

from retina_plugin.config.catalog import load_config
from retina_plugin.errors import UserError
from retina_plugin.models import CutoffFocalLoss, PriorRetinaHead

ONE_ANCHOR_A_CELL = dict(type='AnchorGenerator', strides=[100], scales=[1], ratios=[1.0])
META = dict(img_shape=(100, 200), pad_shape=(100, 200))
BOX = [-50.0, -50, 50, 30]  # Its IoU with the first anchor is 0.8. The second is background.


def gradients(head, p, box_score=None):
    """Those of an object's logit and a background logit, when every score is p."""
    logits = torch.full((1, head.cls_out_channels, 1, 2), float(p)).logit().requires_grad_()
    truth = InstanceData(bboxes=torch.tensor([BOX]), labels=torch.tensor([0]))
    if box_score is not None:
        truth.scores = torch.tensor([box_score])
    losses = head.loss_by_feat([logits], [torch.zeros(1, 4, 1, 2)], [truth], [META])
    return torch.autograd.grad(losses['loss_cls'][0], logits)[0][0, 0, 0].tolist()


def is_least_at(target, head, which, box_score=None):
    """Whether a score is pulled up from everywhere under `target`, and down from over it."""
    under = [target / 10, target * 0.9, target - 1e-3]
    over = [target + 1e-3, target + 0.1 * (1 - target), 0.99]
    pulled_up = all(gradients(head, p, box_score)[which] < 0 for p in under)
    return pulled_up and all(gradients(head, p, box_score)[which] > 0 for p in over)


OBJECT = 0
BACKGROUND = 1


class Passing(CutoffFocalLoss):
    def forward(self, pred, target, weight=None, avg_factor=None):
        return super().forward(pred, target, weight, avg_factor)


class Wrapping(nn.Module):
    use_sigmoid = True

    def __init__(self):
        super().__init__()
        self.inner = CutoffFocalLoss()

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


class Overriding(PriorRetinaHead):
    def loss_by_feat_single(self, *args, **kwargs):
        return super().loss_by_feat_single(*args, **kwargs)


@pytest.mark.parametrize(
    'parts',
    [
        {},
        dict(loss_cls=dict(type='CutoffFocalLoss', one_pass=False)),
        dict(loss_cls=dict(type='CutoffFocalLoss', gamma=0.5)),
        dict(loss_cls=dict(type=Passing)),
        dict(loss_cls=dict(type=Wrapping)),
        dict(type=Overriding),
    ],
    ids=['fast', 'readable', 'gamma', 'subclass', 'wrapper', 'stock steps'],
)
@pytest.mark.parametrize(
    ('settings', 'box_score', 'which', 'target'),
    [
        (dict(label_smoothing=0.02), None, BACKGROUND, 0.01),
        (dict(label_smoothing=0.2), None, OBJECT, 0.9),
        ({}, 0.6, OBJECT, 0.6),
        ({}, 0.51, OBJECT, 0.51),
        ({}, 0.5, OBJECT, 0.5),
        ({}, 0.2, OBJECT, 0.2),
        (dict(soft_target='iou'), None, OBJECT, 0.8),
        (dict(soft_target='iou'), 0.6, OBJECT, 0.48),
        (dict(soft_target='anchor_iou', label_smoothing=0.2), 0.5, OBJECT, 0.42),
    ],
    ids=str,
)
def test_the_loss_is_least_at_the_target(parts, settings, box_score, which, target, either_path):
    head = make_head(anchor_generator=ONE_ANCHOR_A_CELL, **parts, **settings)
    assert is_least_at(target, head, which, box_score)


def test_an_unsure_box_pulls_less_than_a_sure_one():
    head = make_head(anchor_generator=ONE_ANCHOR_A_CELL)
    for p in (0.01, 0.3, 0.9, 0.99):
        assert gradients(head, p, 0.6)[OBJECT] > gradients(head, p)[OBJECT]


def test_a_score_of_one_is_a_hard_target():
    head = make_head(anchor_generator=ONE_ANCHOR_A_CELL)
    for p in (0.01, 0.9, 0.99999):
        assert gradients(head, p, 1.0) == gradients(head, p)


@pytest.mark.parametrize('box_score', [0.4, 0.6])
def test_the_keras_config_keeps_its_formula(box_score, either_path):
    loss_cls = load_config('paper/retinanet_r50_fpn_keras').model.bbox_head.loss_cls
    head = make_head(anchor_generator=ONE_ANCHOR_A_CELL, loss_cls=loss_cls)
    _, expected = formula(torch.tensor(0.9).logit().view(1), torch.tensor([box_score]))
    assert gradients(head, 0.9, box_score)[OBJECT] == pytest.approx(expected.item(), rel=1e-4)


def test_so_does_a_heads_loss_that_is_called_with_targets():
    loss_cls = dict(type='CutoffFocalLoss', one_pass=False)
    head = make_head(anchor_generator=ONE_ANCHOR_A_CELL, loss_cls=loss_cls, label_smoothing=0.1)
    gradients(head, 0.5)
    logits = torch.randn(20, 3)
    targets = torch.rand(20, 3)
    assert_same(head.loss_cls(logits, targets).double(), formula(logits, targets)[0].mean())


class LabelsOnly(nn.Module):
    """Cross entropy, as research code often writes it."""

    use_sigmoid = True

    def forward(self, pred, target, weight, avg_factor):
        one_hot = F.one_hot(target, pred.shape[1] + 1)[:, :-1].float()
        losses = F.binary_cross_entropy_with_logits(pred, one_hot, reduction='none')
        return (losses.sum(dim=1) * weight).sum() / avg_factor


class DenseOnly(nn.Module):
    use_sigmoid = True

    def forward(self, pred, target, weight, avg_factor):
        total = F.binary_cross_entropy_with_logits(pred, target, weight, reduction='sum')
        return total / avg_factor


@pytest.mark.parametrize('loss', [LabelsOnly, DenseOnly, 'CrossEntropyLoss'])
@pytest.mark.parametrize('box_score', [0.3, 0.6])
def test_any_loss_learns_a_boxs_score(loss, box_score):
    loss_cls = dict(type=loss) if isinstance(loss, type) else dict(type=loss, use_sigmoid=True)
    head = make_head(anchor_generator=ONE_ANCHOR_A_CELL, loss_cls=loss_cls)
    assert_same(gradients(head, 0.8, box_score), [0.8 - box_score, 0.8])  # Cross entropy's p - y.


def test_so_does_a_softmax():
    head = make_head(anchor_generator=ONE_ANCHOR_A_CELL, loss_cls=dict(type='CrossEntropyLoss'))
    assert_same(gradients(head, 0.5, 0.6), [0.25 - 0.6, 0.25])  # Four equal logits give 0.25.


def test_smoothing_is_refused_for_a_loss_that_takes_only_labels():
    head = make_head(
        anchor_generator=ONE_ANCHOR_A_CELL, loss_cls=dict(type=LabelsOnly), label_smoothing=0.1
    )
    with pytest.raises(UserError, match='LabelsOnly takes only integer labels.*label_smoothing'):
        gradients(head, 0.5)


def test_a_smoothed_model_scores_background_near_its_target():
    result = train(label_smoothing=0.2)
    assert result.found >= 0.95
    assert result.background == pytest.approx(0.1, abs=0.04)
    assert result.score < 0.9


@pytest.mark.parametrize('box_score', [0.6, 0.51, 0.5])
def test_a_model_learns_its_boxes_score(box_score):
    result = train(box_score)
    assert result.found >= 0.95
    assert result.score == pytest.approx(box_score, abs=0.12)


def test_a_model_learns_the_product_of_score_and_iou_under_the_cutoff():
    result = train(0.4, soft_target='iou')
    assert result.found >= 0.95
    assert result.score == pytest.approx(0.4 * result.iou, abs=0.1)
