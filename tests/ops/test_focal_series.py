import pytest
import torch
from torchvision.ops import sigmoid_focal_loss

from retina_plugin.ops.class_targets import ClassTargets
from retina_plugin.ops.fast.focal_series import suits_series
from retina_plugin.ops.fast.focal_sum import focal_loss_sum
from retina_plugin.ops.focal import Focal

ANCHORS = 4000
CLASSES = 80


def background():
    return ClassTargets(torch.full((ANCHORS, 1), CLASSES), torch.ones(ANCHORS, 1))


def assert_torchvisions(logits, targets):
    assert suits_series(logits, targets, Focal())
    wanted = (targets.labels == torch.arange(CLASSES)).double()
    losses = sigmoid_focal_loss(logits[:, :, 0].double(), wanted) * targets.weights
    planes = logits.view(4, -1, CLASSES).mT.contiguous()
    by_plane = targets.rearranged(lambda values: values.view(4, -1))
    for layout in ((logits, targets), (planes, by_plane)):
        total = focal_loss_sum(*layout, Focal())
        assert total.item() == pytest.approx(losses.sum().item(), rel=1e-5, abs=0)


@pytest.mark.parametrize('logit', [-12, -4.6, -3.6, -3.3, -3.0, -2.9, 0, 30])
def test_background_at_any_one_logit_has_torchvisions_loss(logit):
    assert_torchvisions(logit - torch.rand(ANCHORS, CLASSES, 1) / 100, background())


@pytest.mark.parametrize('spread', [0.5, 1, 4])
def test_objects_and_weights_count_among_easy_anchors(spread):
    targets = background()
    targets.labels[:3] = 7
    targets.weights[100:900] = 0
    targets.weights[900:1200] = 2
    assert_torchvisions(spread * torch.randn(ANCHORS, CLASSES, 1) - 5, targets)


def test_training_and_other_settings_never_take_the_series():
    logits = torch.zeros(ANCHORS, CLASSES, 1)
    smoothed = ClassTargets(background().labels, background().weights, background=0.01)
    assert not suits_series(logits, smoothed, Focal())
    assert not suits_series(logits, background(), Focal(gamma=1.5))
    assert not suits_series(logits, background(), Focal(alpha=(0.25,) * CLASSES))
    assert not suits_series(logits.requires_grad_(), background(), Focal())
