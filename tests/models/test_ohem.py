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


@pytest.mark.parametrize('soft_target', [None, 'iou'])
@pytest.mark.parametrize(
    'loss_cls',
    [
        dict(type='CutoffFocalLoss'),
        dict(type='FocalLoss'),
        dict(type='QualityFocalLoss'),
        dict(type='VarifocalLoss'),
        dict(type='CrossEntropyLoss', use_sigmoid=True),
    ],
    ids=lambda cfg: cfg['type'],
)
def test_anchors_are_ranked_by_the_loss_that_training_uses(loss_cls, soft_target):
    settings = dict(loss_cls=loss_cls, soft_target=soft_target)
    assert_ranked_by_training_loss(settings, samples())


@pytest.mark.parametrize('use_sigmoid', [True, False])
def test_the_ranking_follows_the_scores_of_boxes(use_sigmoid):
    batch = samples()
    batch[1].gt_instances.scores = torch.tensor([0.2, 0.5, 0.9])
    loss_cls = dict(type='CrossEntropyLoss', use_sigmoid=use_sigmoid)
    assert_ranked_by_training_loss(dict(loss_cls=loss_cls), batch)


def assert_ranked_by_training_loss(settings, batch):
    """The losses that the miner ranks add up to the class loss of a head that does not mine."""
    head = make_head(train_cfg=dict(miner=dict(type='OHEMAnchorMiner')), **settings)
    select = head.miner.select
    ranked = []

    def record(losses, boxes, state):
        ranked.append(losses[state >= 0].sum())
        return select(losses, boxes, state)

    head.miner.select = record
    assert total(head.loss(features(), batch)).isfinite()

    unmined = make_head(**settings).loss(features(), batch)
    object_anchors = unmined['anchors_object'] * len(batch)
    torch.testing.assert_close(
        sum(ranked) / object_anchors, sum(unmined['loss_cls']), rtol=1e-5, atol=0
    )


@pytest.mark.parametrize('name', ['GHMC', 'BatchedGHMC'])
def test_ghm_is_refused_by_name(name):
    with pytest.raises(UserError, match=f'miner cannot rank anchors by {name}'):
        make_head(train_cfg=dict(miner=dict(type='OHEMAnchorMiner')), loss_cls=dict(type=name))
