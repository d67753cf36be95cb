import itertools

import pytest
import torch
from helpers.formula import formula
from helpers.heads import (
    OURS,
    SIZE,
    STOCK,
    assert_same,
    features,
    make_head,
    outcome,
    samples,
    total,
)
from mmdet.models.utils import unpack_gt_instances
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox_overlaps
from mmengine.structures import InstanceData

from retina_plugin.errors import UserError
from retina_plugin.models import PriorRetinaHead
from retina_plugin.ops.fast.paths import gpu_path

GIOU = dict(reg_decoded_bbox=True, loss_bbox=dict(type='GIoULoss'))


def awkward_batch(boxes=3):
    batch = samples(boxes=boxes)
    batch[0].ignored_instances = InstanceData(bboxes=torch.tensor([[100.0, 20, 200, 120]]))
    batch[1].set_metainfo(dict(img_shape=(150, 190), pad_shape=(160, 192)))
    batch[1].gt_instances.bboxes *= 0.8
    return batch


@pytest.mark.parametrize('ours', list(itertools.product([True, False], repeat=3))[:-1])
def test_any_mix_of_parts_gives_stock_results(ours, either_path):
    parts = {name: (OURS if mine else STOCK)[name] for name, mine in zip(OURS, ours)}
    assert_same(
        outcome(make_head(parts), awkward_batch()), outcome(make_head(STOCK), awkward_batch())
    )


@pytest.mark.parametrize(
    'settings',
    [
        GIOU,
        dict(norm_cfg=dict(type='GN', num_groups=2)),
        dict(stacked_convs=0),
        dict(loss_bbox=dict(type='SmoothL1Loss', beta=1 / 9)),
        dict(loss_bbox=dict(type='GHMR'), loss_cls=dict(type='GHMC', use_sigmoid=True)),
        dict(loss_cls=dict(type='CrossEntropyLoss', use_sigmoid=True)),
        dict(loss_cls=dict(type='CrossEntropyLoss')),
        dict(
            bbox_coder=dict(
                type='DeltaXYWHBBoxCoder', target_means=[0.1] * 4, target_stds=[0.2] * 4
            )
        ),
        dict(bbox_coder=dict(type='TBLRBBoxCoder')),
        dict(train_cfg=dict(pos_weight=2)),
        dict(train_cfg=dict(allowed_border=40)),
        dict(
            train_cfg=dict(
                sampler=dict(
                    type='RandomSampler', num=64, pos_fraction=0.5, add_gt_as_proposals=False
                )
            )
        ),
    ],
    ids=str,
)
def test_stock_settings_give_stock_results(settings, either_path):
    assert_same(
        *(outcome(make_head(parts, **settings), awkward_batch()) for parts in (OURS, STOCK))
    )


@pytest.mark.parametrize('boxes', [0, 2, 60])
@pytest.mark.parametrize(
    'settings', [{}, dict(label_smoothing=0.1, soft_target='iou', **GIOU)], ids=str
)
@pytest.mark.parametrize('layout', [torch.contiguous_format, torch.channels_last])
def test_fast_paths_change_nothing(boxes, settings, layout):
    size = (320, 448)
    x = [
        level.detach().contiguous(memory_format=layout).requires_grad_()
        for level in features(2, size)
    ]
    fast = outcome(make_head(**settings), samples(2, boxes, size), x)
    plain = make_head(
        **settings,
        loss_cls=dict(type='CutoffFocalLoss', one_pass=False),
        train_cfg=dict(assigner=dict(type='IgnoreStateAssigner', sparse=False)),
        sparse_box_tower=False,
        anchor_cache_size=0,
    )
    expected = outcome(plain, samples(2, boxes, size))
    assert_same(fast, expected)
    for packed in (True, False):
        with gpu_path():
            head = make_head(**settings, packed_levels=packed)
            assert_same(outcome(head, samples(2, boxes, size), x), expected)


def stock_targets(batch, maps):
    """Stock's (labels, weights, boxes, anchors), flat over levels, then images, then anchors."""
    stock = make_head(STOCK, **GIOU)
    instances, ignored, metas = unpack_gt_instances(batch)
    anchors, valid = stock.get_anchors([level.shape[-2:] for level in maps], metas, 'cpu')
    found = stock.get_targets(anchors, valid, instances, metas, ignored)
    flat = [torch.cat([level.flatten(0, 1) for level in part]) for part in found[:3]]
    return *flat, torch.cat([level.repeat(len(batch), 1) for level in anchors[0]])


def rows(maps, width):
    return torch.cat([level.permute(0, 2, 3, 1).reshape(-1, width) for level in maps])


def loss_on(head, logits, deltas, batch):
    instances, ignored, metas = unpack_gt_instances(batch)
    return head.loss_by_feat(logits, deltas, instances, metas, ignored)


@pytest.mark.parametrize('seed', range(5))
def test_ignored_anchors_get_no_gradient_and_states_are_logged(seed, either_path):
    head, batch = make_head(label_smoothing=0.1 * (seed % 2)), awkward_batch(1 + 3 * seed)
    logits, deltas = head(features())
    losses = loss_on(head, logits, deltas, batch)
    grads = torch.autograd.grad(total(losses), [*logits, *deltas])
    labels, weights, _, _ = stock_targets(batch, logits)
    assert torch.equal(rows(grads[:5], 3).any(dim=1), weights > 0)
    assert torch.equal(rows(grads[5:], 4).any(dim=1), labels < 3)
    assert 2 * losses['anchors_ignored'] == (weights == 0).sum() > 0
    assert 2 * losses['anchors_object'] == (labels < 3).sum()
    assert 2 * losses['anchors_background'] == ((labels == 3) & (weights > 0)).sum()


@pytest.mark.parametrize('soft_target', [None, 'iou', 'anchor_iou'])
@pytest.mark.parametrize(('smoothing', 'score'), [(0, None), (0.2, None), (0, 0.8), (0.1, 0.4)])
def test_soft_targets_follow_the_formula(soft_target, smoothing, score, either_path):
    head, batch = make_head(soft_target=soft_target, label_smoothing=smoothing), awkward_batch()
    for sample in batch if score else ():
        sample.gt_instances.scores = torch.full((3,), score)
    logits, deltas = head(features())
    labels, weights, boxes, anchors = stock_targets(batch, logits)
    quality = torch.full((len(labels),), score or 1.0)
    if soft_target:
        predicted = head.bbox_coder.decode(anchors, rows(deltas, 4).detach())
        quality *= bbox_overlaps(
            predicted if soft_target == 'iou' else anchors, boxes, is_aligned=True
        )
    targets = torch.nn.functional.one_hot(labels, 4)[:, :3] * quality[:, None]
    values, _ = formula(rows(logits, 3), targets * (1 - smoothing) + smoothing / 2, quality=True)
    expected = (values * weights[:, None]).sum() / (labels < 3).sum()
    assert_same(sum(loss_on(head, logits, deltas, batch)['loss_cls']).double(), expected)


@pytest.mark.parametrize('loss', ['QualityFocalLoss', 'VarifocalLoss', 'FocalLoss'])
def test_other_losses_get_the_soft_targets(loss):
    head = make_head(loss_cls=dict(type=loss), soft_target='anchor_iou')
    logits, deltas = head(features())
    labels, weights, boxes, anchors = stock_targets(awkward_batch(), logits)
    iou = bbox_overlaps(anchors, boxes, is_aligned=True)
    dense = torch.nn.functional.one_hot(labels, 4)[:, :3] * iou[:, None]
    target = (labels, iou) if loss == 'QualityFocalLoss' else dense
    each = MODELS.build(dict(type=loss, reduction='none'))(rows(logits, 3), target)
    expected = (each.view(len(labels), -1).sum(1) * weights).sum() / (labels < 3).sum()
    assert_same(sum(loss_on(head, logits, deltas, awkward_batch())['loss_cls']), expected)


def test_adaptive_matching_gives_what_its_assigner_gives():
    head, batch = make_head(train_cfg=dict(assigner=dict(type='ATSSAssigner', topk=9))), samples(1)
    levels = head.prior_generator.grid_priors([x.shape[-2:] for x in features(1)], device='cpu')
    priors = InstanceData(priors=torch.cat(levels))
    expected = head.assigner.assign(priors, [len(each) for each in levels], batch[0].gt_instances)
    assert head.loss(features(1), batch)['anchors_object'] == (expected.gt_inds > 0).sum() > 0


def test_an_empty_image_adds_nothing_to_the_normaliser():
    head, (full, empty), x = make_head(), samples(), features()
    empty.gt_instances = empty.gt_instances[:0]
    alone = [head.loss([level[i : i + 1] for level in x], [s]) for i, s in enumerate((full, empty))]
    expected = total(alone[0]) + total(alone[1]) / alone[0]['anchors_object']
    assert_same(total(head.loss(x, [full, empty])), expected)


def test_centre_rule_ignores_anchors_past_the_image():
    head, batch = make_head(padding='center'), samples(1, boxes=0)
    batch[0].set_metainfo(dict(img_shape=(100, 130)))
    cells = sum(-(-100 // stride) * -(-130 // stride) for stride in (8, 16, 32, 64, 128))
    assert head.loss(features(1), batch)['anchors_background'] == 9 * cells


@pytest.mark.parametrize('prior', [0.01, 0.2, [0.001, 0.05, 0.3], None])
def test_a_fresh_head_scores_its_prior(prior):
    head = PriorRetinaHead(
        3, 4, feat_channels=16, prior_prob=prior, loss_cls=dict(type='CutoffFocalLoss')
    )
    head.init_weights()
    scores = rows(head(features())[0], 3).sigmoid()
    torch.testing.assert_close(
        scores, torch.tensor(prior or 0.5).expand_as(scores), rtol=0.02, atol=0
    )


def test_init_cfg_keeps_its_own_prior_and_loaded_weights_win(tmp_path):
    override = dict(type='Normal', name='retina_cls', std=0.01, bias_prob=0.1)
    init_cfg = dict(type='Normal', layer='Conv2d', std=0.01, override=override)
    head = make_head(init_cfg=init_cfg)
    head.init_weights()
    torch.testing.assert_close(head.retina_cls.bias.sigmoid(), torch.full((27,), 0.1))
    with pytest.raises(UserError, match='prior_prob is 0.3'):
        make_head(init_cfg=init_cfg, prior_prob=0.3)

    torch.save(make_head(STOCK).state_dict(), tmp_path / 'head.pth')
    head = make_head(init_cfg=dict(type='Pretrained', checkpoint=str(tmp_path / 'head.pth')))
    head.init_weights()
    torch.testing.assert_close(head.state_dict(), make_head(STOCK).state_dict())


@pytest.mark.parametrize('bias', [-30, -4.5, 0])
@pytest.mark.parametrize(
    'settings', [{}, dict(sparse_box_tower=False), dict(threshold_first=False)], ids=str
)
def test_detections_are_stocks(bias, settings):
    found = []
    for head in (make_head(**settings), make_head(STOCK)):
        head.retina_cls.bias.data += bias
        results = head.eval().predict(features(2, (320, 448)), samples(size=(320, 448)), True)
        found.append([(each.bboxes, each.scores, each.labels) for each in results])
    assert (len(found[1][0][0]) > 0) == (bias > -30)
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)


def test_half_precision_is_decoded_in_float32():
    # bfloat16 scores tie, and stock's order among ties depends on how many it sorts.
    head, metas = make_head(threshold_first=False), [sample.metainfo for sample in samples()]
    halves = [[level.bfloat16() for level in maps] for maps in head(features())]
    widened = [[level.float() for level in maps] for maps in halves]
    expected = make_head(STOCK).predict_by_feat(*widened, batch_img_metas=metas)
    assert torch.equal(
        head.predict_by_feat(*halves, batch_img_metas=metas)[0].bboxes, expected[0].bboxes
    )


def test_trains_under_autocast_after_inference_mode():
    head = make_head(**GIOU)
    with torch.inference_mode():
        expected = total(head.loss(features(), samples())).item()
    with torch.autocast('cpu', torch.bfloat16):
        losses, grads = outcome(head, samples())
    assert total(losses).item() == pytest.approx(expected, rel=0.03)
    assert all(grad.isfinite().all() for grad in grads)


def test_the_anchor_cache_is_bounded():
    head = make_head(anchor_cache_size=2)
    for width in (64, 96, 128, 64):
        head.loss(features(1, (64, width)), samples(1, size=(64, width)))
    assert len(head.anchor_cache) == 2
    assert head.anchor_cache.grid(features(1, SIZE)) is head.anchor_cache.grid(features(2, SIZE))


def test_guided_loss_is_as_large_as_the_box_loss_and_keeps_its_direction():
    (plain, slopes), (guided, scaled) = (
        outcome(make_head(guided_loss=on), samples()) for on in (False, True)
    )
    ratio = plain['loss_bbox'].sum() / plain['loss_cls'].sum()
    assert_same(guided, {'loss_cls': plain['loss_cls'] * ratio, 'loss_bbox': plain['loss_bbox']})
    assert_same(scaled[0], slopes[0] * ratio)  # The class subnet's first layer.


@pytest.mark.parametrize(
    'setting',
    [
        {'prior_prob': 1},
        {'prior_prob': [0.1]},
        {'soft_target': 'giou'},
        {'label_smoothing': 1},
        {'padding': 'x'},
    ],
    ids=str,
)
def test_bad_settings_are_refused_by_name(setting):
    with pytest.raises(UserError, match=next(iter(setting))):
        make_head(**setting)


def test_a_label_past_num_classes_is_refused():
    batch = samples()
    batch[0].gt_instances.labels[0] = 3
    with pytest.raises(UserError, match='num_classes'):
        make_head().loss(features(), batch)


def init_cfg_with_bias(bias):
    override = dict(type='Normal', name='retina_cls', std=0.01, bias=bias)
    return dict(type='Normal', layer='Conv2d', std=0.01, override=override)


def test_a_rounded_bias_in_init_cfg_agrees_with_its_prior():
    head = make_head(init_cfg=init_cfg_with_bias(-2.944), prior_prob=0.05)
    assert head.prior_prob == pytest.approx(0.05, rel=1e-3)


def test_a_bias_in_init_cfg_wins_over_the_prior_that_the_main_config_passes_on():
    head = make_head(init_cfg=init_cfg_with_bias(-2.944), prior_prob=0.01)
    assert head.prior_prob == pytest.approx(0.05, rel=1e-3)


def test_the_guided_loss_is_zero_for_a_batch_with_no_object():
    [sample] = samples(images=1)
    sample.gt_instances = sample.gt_instances[:0]
    losses = make_head(guided_loss=True).loss(features(images=1), [sample])
    assert sum(losses['loss_cls']) == 0
