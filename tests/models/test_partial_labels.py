"""A class that an image's data set does not label adds no background loss there."""

import pytest
import torch
from helpers.heads import OURS, assert_same, features, make_head, outcome, samples


def head_with(one_pass=True):
    return make_head(loss_cls=dict(type=OURS['loss'], one_pass=one_pass))


def batch():
    both = samples()
    both[0].gt_instances.labels[:] = 0
    both[0].set_metainfo(dict(unlabelled_classes=(1, 2)))
    return both


@pytest.mark.parametrize('one_pass', [True, False])
def test_only_object_anchors_train_the_unlabelled_columns(one_pass):
    def slopes(given):
        head = head_with(one_pass)
        logits, deltas = head(features())
        found = [each.gt_instances for each in given], [each.metainfo for each in given]
        loss = sum(head.loss_by_feat(logits, deltas, *found)['loss_cls'])
        grads = torch.autograd.grad(loss, logits)
        return torch.cat([grad.permute(0, 2, 3, 1).reshape(2, -1, 3) for grad in grads], dim=1)

    whole = batch()
    whole[0].set_metainfo(dict(unlabelled_classes=()))
    expected = slopes(whole)
    is_object = expected[0, :, 0] < 0  # Only a target of 1 pulls a logit up.
    assert is_object.any() and expected[0, ~is_object, 1:].any()
    expected[0, ~is_object, 1:] = 0
    torch.testing.assert_close(slopes(batch()), expected, rtol=1e-5, atol=0)


def test_the_fast_and_readable_losses_agree():
    assert_same(*(outcome(head_with(one_pass), batch()) for one_pass in (True, False)))
