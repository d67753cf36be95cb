"""Task-aligned matching, against MMDetection's `TaskAlignedAssigner` and TOOD's losses."""

from contextlib import nullcontext

import pytest
import torch
from helpers.heads import STOCK, assert_same, features, make_head, outcome, samples
from mmdet.models.losses import GIoULoss, QualityFocalLoss
from mmdet.models.task_modules import AnchorGenerator, TaskAlignedAssigner
from mmengine.structures import InstanceData

from retina_plugin.benchmarking.synthetic import random_boxes
from retina_plugin.errors import UserError
from retina_plugin.models import IgnoreStateAssigner, PriorRetinaHead
from retina_plugin.ops.boxes import Anchors, PaddedBoxes
from retina_plugin.ops.extra.aligned import Predictions
from retina_plugin.ops.fast.paths import gpu_path

SIZE, STRIDES = (256, 384), (8, 16, 32, 64, 128)
SQUARES = dict(strides=STRIDES, ratios=[1.0], scales=[5])
ANCHORS = torch.cat(
    AnchorGenerator(**SQUARES).grid_priors(
        [(SIZE[0] // s, SIZE[1] // s) for s in STRIDES], device='cpu'
    )
)
FRESH = InstanceData(priors=ANCHORS, bboxes=ANCHORS, scores=torch.full((len(ANCHORS), 3), 0.01))
ALIGNED = dict(type='IgnoreStateAssigner', aligned_topk=10, ignore_iof_thr=0.5)
GOOD = [100.0, 60, 171, 130]


def truth(boxes):
    boxes = torch.as_tensor(boxes, dtype=torch.float32).reshape(-1, 4)
    return InstanceData(bboxes=boxes, labels=torch.arange(len(boxes)))


def held(anchors, boxes):
    """(anchors, boxes): whether the box holds the anchor's centre."""
    centres = (anchors[:, None, :2] + anchors[:, None, 2:]) / 2
    return ((centres > boxes[:, :2] + 0.01) & (centres < boxes[:, 2:] - 0.01)).all(dim=2)


def by_stock(predicted, given):
    """Each anchor's box, and TOOD's target. With no score outside a box, the rankings agree."""
    scores = predicted.scores[:, given.labels] * held(predicted.priors, given.bboxes)
    inside = InstanceData(priors=predicted.priors, bboxes=predicted.bboxes, scores=scores)
    result = TaskAlignedAssigner(10).assign(inside, truth(given.bboxes), alpha=0.5)
    target = torch.zeros(len(scores))
    for box in range(len(given)):
        if (own := result.gt_inds == box + 1).any():
            suits = result.assign_metrics[own]
            target[own] = suits / suits.max() * result.max_overlaps[own].max()
    return result.gt_inds, target


def owners(boxes, regions=()):
    assigner = IgnoreStateAssigner(aligned_topk=10, ignore_iof_thr=0.5)
    return assigner.assign(FRESH, truth(boxes), truth(regions)).gt_inds


@pytest.mark.parametrize('matrix', [1 << 23, 5000])
@pytest.mark.parametrize('count', [0, 1, 7, 60])
def test_it_matches_as_stock_does(count, matrix, monkeypatch):
    monkeypatch.setattr('retina_plugin.ops.boxes.MATRIX_PER_IMAGE', matrix)
    draw = torch.Generator().manual_seed(count)
    given = truth(random_boxes(count, SIZE, draw))
    predicted = InstanceData(
        priors=ANCHORS,
        bboxes=ANCHORS + 4 * torch.randn(ANCHORS.shape, generator=draw),
        scores=torch.rand(len(ANCHORS), count, generator=draw),
    )
    found = IgnoreStateAssigner(aligned_topk=10, match_low_quality=False).assign(predicted, given)
    boxes, target = by_stock(predicted, given)
    assert torch.equal(found.gt_inds, boxes) and (boxes > 0).sum() >= count
    assert_same(found.get_extra_property('quality'), target)


def test_a_box_between_the_centres_takes_the_nearest_anchor():
    assert ANCHORS[owners([41.0, 49, 44, 53]) > 0].tolist() == [[20, 28, 60, 68]]


@pytest.mark.parametrize(
    'bad', [[9, 9, 9, 40], [50, 50, 20, 20], [0, 0, torch.nan, 9], [0, 0, torch.inf, 9]]
)
def test_a_bad_box_matches_nothing_and_harms_no_other(bad):
    assert torch.equal(owners([GOOD, bad]), owners(GOOD)) and (owners(GOOD) > 0).sum() == 10


@pytest.mark.parametrize('boxes', [[], [GOOD]])
def test_a_region_ignores_the_background_anchors_that_it_holds(boxes):
    region, plain = torch.tensor([[90.0, 50, 201, 150]]), owners(boxes)
    wanted = plain.masked_fill(held(ANCHORS, region)[:, 0] & (plain == 0), -1)
    assert torch.equal(owners(boxes, region), wanted)


def test_anchors_on_padding_are_no_candidates():
    padding = ANCHORS[:, 0] + ANCHORS[:, 2] > 2 * 120
    given = Anchors(ANCHORS), PaddedBoxes.of_one(torch.tensor(GOOD)), None
    state, *_ = IgnoreStateAssigner(aligned_topk=10).match(
        *given, padding[None], None, Predictions.fresh(ANCHORS, 1), torch.zeros(1, 1).long()
    )
    assert (state[0, padding] == -1).all() and (state[0, ~padding] == 1).sum() == 10


def aligned_head(assigner=ALIGNED, **settings):
    usual = dict(
        anchor_generator=dict(type='AnchorGenerator', **SQUARES),
        bbox_coder=dict(type='DeltaXYWHBBoxCoder', target_stds=[0.1, 0.1, 0.2, 0.2]),
        reg_decoded_bbox=True,
        soft_target='iou',
        loss_cls=dict(type='CutoffFocalLoss', alpha=None, cutoff=0.0, quality=True),
        loss_bbox=dict(type='GIoULoss', loss_weight=2.0),
    )
    return make_head(train_cfg=dict(assigner=assigner), **{**usual, **settings})


def tood_losses(head, x, batch):
    logits, deltas = (torch.cat([level.flatten(2).mT for level in maps], dim=1) for maps in head(x))
    sizes = [level.shape[2:] for level in x]
    anchors = torch.cat(head.prior_generator.grid_priors(sizes, device='cpu'))
    of_class = of_box = total = 0
    for own, moves, sample in zip(logits, deltas, batch):
        given, boxes = sample.gt_instances, head.bbox_coder.decode(anchors, moves)
        seen = InstanceData(priors=anchors, bboxes=boxes.detach(), scores=own.detach().sigmoid())
        owner, target = by_stock(seen, given)
        labels = torch.cat([torch.tensor([3]), given.labels])[owner]
        of_class += QualityFocalLoss(reduction='sum')(own, (labels, target))
        pairs = boxes[owner > 0], given.bboxes[owner[owner > 0] - 1]
        of_box += GIoULoss(reduction='sum', loss_weight=2.0)(*pairs, target[owner > 0])
        total += target.sum()
    return of_class / total, of_box / total


class OwnAssigner(IgnoreStateAssigner):
    def assign(self, *args, **kwargs):
        return super().assign(*args, **kwargs)


class OwnBoxLoss(GIoULoss):
    pass


@pytest.mark.parametrize('way', ['plain', 'gpu', 'hooked', 'own assigner', 'own box loss'])
def test_the_losses_and_gradients_are_toods(way):
    head = aligned_head({**ALIGNED, 'type': OwnAssigner} if way == 'own assigner' else ALIGNED)
    if way == 'own box loss':
        head.loss_bbox = OwnBoxLoss(loss_weight=2.0)
    if way == 'hooked':
        head.register_forward_hook(lambda *_: None)
    batch, x = samples(3), features(3)
    batch[2].gt_instances = batch[2].gt_instances[:0]
    with gpu_path() if way == 'gpu' else nullcontext():
        losses, grads = outcome(head, batch, x)
    wanted = tood_losses(head, x, batch)
    assert_same((losses['loss_cls'].sum(), losses['loss_bbox'].sum()), wanted)
    assert_same(grads, torch.autograd.grad(sum(wanted), [*head.parameters(), *x]))


class OwnTargets(PriorRetinaHead):
    def get_targets(self, *args, **kwargs):
        return super().get_targets(*args, **kwargs)


def test_what_gives_no_predictions_is_refused_by_name():
    with pytest.raises(UserError, match=r'aligned_topk .* OwnTargets overrides get_targets'):
        aligned_head(type=OwnTargets)
    with pytest.raises(UserError, match=r'aligned_topk needs .*PriorRetinaHead'):
        outcome(make_head(STOCK, dict(assigner=ALIGNED)), samples())
    with pytest.raises(UserError, match='aligned_topk must be 1 or more'):
        IgnoreStateAssigner(aligned_topk=0)


def test_a_tiny_box_whose_nearest_anchor_is_excluded_takes_the_next_nearest():
    anchors = torch.tensor([[0.0, 0, 8, 8], [8, 0, 16, 8], [16, 0, 24, 8]])  # Centres 4, 12, 20.
    matches = IgnoreStateAssigner(aligned_topk=10).match(
        Anchors(anchors),
        PaddedBoxes.of_one(torch.tensor([16.5, 3, 17.5, 5])),
        excluded=torch.tensor([[False, False, True]]),
        predictions=Predictions.fresh(anchors, 1),
        labels=torch.tensor([[0]]),
    )
    assert matches.state.tolist() == [[0, 1, -1]]
