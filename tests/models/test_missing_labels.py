"""`ignore_background_above`: a likely object with no box is not trained on as background."""

import pytest
import torch
from helpers.heads import features, make_head, samples
from torchvision.ops import box_iou

from retina_plugin.commands.records.train import Train
from retina_plugin.commands.train import build_config
from retina_plugin.errors import UserError


def as_rows(maps):
    return torch.cat([one.permute(0, 2, 3, 1).reshape(2, -1, 3) for one in maps], dim=1)


def run(**settings):
    head, batch = make_head(**settings), samples()
    logits, deltas = head(features())
    given = [each.gt_instances for each in batch], [each.metainfo for each in batch]
    losses = head.loss_by_feat(logits, deltas, *given)
    slopes = as_rows(torch.autograd.grad(sum(losses['loss_cls']), logits))
    anchors = torch.cat(
        head.prior_generator.grid_priors([x.shape[2:] for x in logits], device='cpu')
    )
    iou = torch.stack([box_iou(anchors, each.bboxes).amax(1) for each in given[0]])
    return slopes, as_rows(logits).sigmoid().amax(2), iou, losses


@pytest.mark.parametrize('topk', [None, 9])
def test_only_high_scores_away_from_boxes_lose_their_gradient(topk, either_path):
    assigner = dict(
        type='IgnoreStateAssigner', pos_iou_thr=0.5, neg_iou_thr=0.4, adaptive_topk=topk
    )
    expected, score, iou, before = run(train_cfg=dict(assigner=assigner))
    above = float(score.detach().median()) + 1e-4
    is_background = (expected > 0).all(dim=2)
    spared = is_background & (score > above) & (iou < 0.2)
    assert spared.any() and (is_background & (score > above) & ~spared).any()
    expected[spared] = 0
    slopes, _, _, after = run(train_cfg=dict(assigner=assigner), ignore_background_above=above)
    torch.testing.assert_close(slopes, expected, rtol=1e-5, atol=0)
    assert after['anchors_ignored'] - before['anchors_ignored'] == spared.sum() / 2


@pytest.mark.parametrize(
    'settings',
    [
        dict(ignore_background_above=1.0),
        dict(ignore_background_above=0.005),
        dict(ignore_background_above=0.25, train_cfg=dict(miner=dict(type='OHEMAnchorMiner'))),
        dict(ignore_background_above=0.25, prior_prob=None),
        dict(ignore_background_above=0.25, loss_cls=dict(type='CrossEntropyLoss')),
    ],
)
def test_a_setting_that_would_ignore_all_or_nothing_is_refused(settings):
    with pytest.raises(UserError, match='ignore_background_above'):
        make_head(**settings)


def test_the_flag_sets_it_on_our_head_only():
    cfg = build_config(Train('retinanet_r50_fpn_focal', missing_labels=True))
    assert cfg.model.bbox_head.ignore_background_above == 0.25
    with pytest.raises(UserError, match='PriorRetinaHead'):
        build_config(Train('mmdet::atss/atss_r50_fpn_1x_coco.py', missing_labels=True))
