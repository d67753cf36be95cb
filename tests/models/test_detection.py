"""Decoding a batch at once, and sharing a pass with the loss, change no result."""

import pytest
import torch
from helpers.heads import STOCK, assert_same, features, make_head, samples

from retina_plugin.models import PriorRetinaHead


def fields(detections):
    return [(found.bboxes, found.scores, found.labels) for found in detections]


@pytest.mark.parametrize('layout', [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize('scale', [1, 40], ids=['distinct', 'saturated'])
@pytest.mark.parametrize(('score_thr', 'nms_pre'), [(0, 7), (0.6, 50), (0.9999, 5000), (0.3, -1)])
def test_candidates_come_in_stocks_order(layout, scale, score_thr, nms_pre):
    ours = make_head()
    cfg = ours.test_cfg.copy()
    cfg.update(score_thr=score_thr, nms_pre=nms_pre, min_bbox_size=-1)
    logits, deltas = ours(features(3))
    logits = [(scale * level).contiguous(memory_format=layout) for level in logits]
    for level in logits:
        level[1] = -torch.inf  # An image with nothing in it, between two others.
    given = dict(batch_img_metas=[one.metainfo for one in samples(3)], cfg=cfg, with_nms=False)
    found = ours.predict_by_feat(logits, deltas, **given)
    expected = make_head(STOCK).predict_by_feat(logits, deltas, **given)
    if scale == 1:
        torch.testing.assert_close(fields(found), fields(expected))
    else:  # Scores tie at 1, and stock's order among ties is arbitrary.
        torch.testing.assert_close([one.scores for one in found], [one.scores for one in expected])


class OwnLoss(PriorRetinaHead):
    def loss(self, *args):
        return {'loss_own': sum(super().loss(*args)['loss_cls'])}


@pytest.mark.parametrize(
    ('settings', 'passes'),
    [
        ({}, 1),
        (dict(voting=True, soft_target='iou'), 1),
        (dict(loss_bbox=dict(type='MSELoss')), 1),
        (dict(type=OwnLoss), 2),
    ],
    ids=str,
)
def test_one_pass_gives_the_loss_and_the_boxes(settings, passes, either_path, monkeypatch):
    head = make_head(**settings).eval()
    x = features()
    batch = samples()
    batch[1].set_metainfo(dict(scale_factor=(0.5, 2.0)))
    expected = head.loss(x, batch), fields(head.predict(x, batch, rescale=True))

    weights_used = []
    conv2d = torch.nn.functional.conv2d

    def counted_conv2d(maps, weight, *args):
        weights_used.append(weight)
        return conv2d(maps, weight, *args)

    monkeypatch.setattr(torch.nn.functional, 'conv2d', counted_conv2d)
    losses, detections = head.loss_and_predict(x, batch, rescale=True)
    assert_same((losses, fields(detections)), expected)
    assert len(detections[1]) > 0
    assert sum(weight is head.retina_cls.weight for weight in weights_used) <= passes * len(x)


@pytest.mark.parametrize('rescale', [False, True])
def test_proposals_are_rescaled_when_asked(rescale):
    head = make_head().eval()
    x = features()
    batch = samples()
    batch[1].set_metainfo(dict(scale_factor=(0.5, 2.0)))
    proposal_cfg = head.test_cfg.copy()
    proposal_cfg.max_per_img = 2
    _, proposals = head.loss_and_predict(x, batch, proposal_cfg, rescale=rescale)
    detections = head.predict(x, batch, rescale=rescale)
    assert len(detections[1]) > 2
    assert_same(fields(proposals), fields([found[:2] for found in detections]))
