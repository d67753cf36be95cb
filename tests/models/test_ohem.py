import pytest
import torch
from helpers.heads import features, make_head, samples, total
from torchvision.ops import nms

from retina_plugin.benchmarking.synthetic import random_boxes
from retina_plugin.errors import UserError
from retina_plugin.models import OHEMAnchorMiner


@pytest.mark.parametrize('nms_iou', [0.05, 0.5, None])
def test_keeps_the_hardest_that_survive_nms(nms_iou):
    boxes = random_boxes(3000, (100, 100), torch.Generator().manual_seed(0))
    hardness, state = torch.rand(3000), torch.randint(-1, 2, (3000,))
    usable = (state >= 0).nonzero()[:, 0]
    expected = usable[nms(boxes[usable], hardness[usable], nms_iou or 1.0)[:128]]
    assert torch.equal(OHEMAnchorMiner(128, nms_iou).select(hardness, boxes, state), expected)


@pytest.mark.parametrize(('objects', 'kept'), [(100, (32, 96)), (5, (5, 15)), (0, (0, 3))])
def test_one_object_to_three_background(objects, kept):
    state = (torch.arange(1000) < objects).long()
    chosen = state[OHEMAnchorMiner(128, None, 3).select(torch.rand(1000), None, state)]
    assert (chosen.sum(), (chosen == 0).sum()) == kept


def test_only_mined_anchors_get_a_gradient():
    head = make_head(train_cfg=dict(miner=dict(type='OHEMAnchorMiner', batch_size=16)))
    logits, deltas = head(features())
    batch = samples()
    losses = head.loss_by_feat(
        logits, deltas, [s.gt_instances for s in batch], [s.metainfo for s in batch]
    )
    grads = torch.autograd.grad(total(losses), logits)
    touched = sum(grad.unflatten(1, (9, 3)).any(dim=2).flatten(1).sum(dim=1) for grad in grads)
    assert touched.tolist() == [16, 16]
    assert total(head.loss(features(), batch)) == total(losses)


@pytest.mark.parametrize('setting', [{'batch_size': 0}, {'nms_iou': 2}, {'neg_pos_ratio': 0}])
def test_bad_settings_are_refused_by_name(setting):
    with pytest.raises(UserError, match=next(iter(setting))):
        OHEMAnchorMiner(**setting)


def test_a_class_that_an_image_does_not_label_makes_no_anchor_hard():
    head = make_head(train_cfg=dict(miner=dict(type='OHEMAnchorMiner', batch_size=16)))
    [sample] = samples(images=1)
    sample.gt_instances = sample.gt_instances[:0]
    sample.set_metainfo(dict(unlabelled_classes=(2,)))
    logits, deltas = head(features(images=1))
    raised = [level.clone() for level in logits]
    raised[0][:, 2::3, :5] += 10  # Class 2 scores high in the top rows of the finest level.

    plain_losses = head.loss_by_feat(logits, deltas, [sample.gt_instances], [sample.metainfo])
    raised_losses = head.loss_by_feat(raised, deltas, [sample.gt_instances], [sample.metainfo])
    torch.testing.assert_close(raised_losses['loss_cls'], plain_losses['loss_cls'])
