"""Whatever a subclass, a patch or a hook sees of a stock detector, it sees of ours."""

import functools
import inspect
from collections import Counter

import pytest
import torch
from helpers.detectors import outcome, stock_and_ours
from helpers.heads import STOCK, assert_same, features, make_head, samples, total
from helpers.heads import outcome as head_outcome
from mmdet.models import RetinaHead
from mmdet.models.task_modules import AnchorGenerator, BboxOverlaps2D
from mmengine.model import BaseModel, ImgDataPreprocessor
from mmengine.structures import InstanceData
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from retina_plugin.benchmarking.synthetic import synthetic_batch
from retina_plugin.errors import UserError
from retina_plugin.models import IgnoreStateAssigner, PriorRetinaHead
from retina_plugin.models.fast.fallback import foreign_methods, overrides, record_methods
from retina_plugin.models.targets.box_losses import box_loss_obstacles
from retina_plugin.ops.fast.paths import gpu_path

PARTS = [
    '',
    'backbone',
    'backbone.layer2',
    'backbone.layer2.0',
    'bbox_head',
    'bbox_head.assigner',
    'bbox_head.sampler',
    'bbox_head.bbox_coder',
    'bbox_head.prior_generator',
    'bbox_head.loss_cls',
    'bbox_head.loss_bbox',
    'bbox_head.reg_convs.0',
]
GIOU = dict(reg_decoded_bbox=True, loss_bbox=dict(type='GIoULoss'))


@pytest.fixture(scope='module')
def models():
    stock, ours, _ = stock_and_ours()
    for model in (stock, ours):
        model.bbox_head.retina_cls.bias.data[::97] = -2.5  # So that there are detections.
    return stock, ours


def part_of(model, path):
    for name in filter(None, path.split('.')):
        model = getattr(model, name)
    return model


def work(model):
    """A training pass and a prediction."""
    batch = synthetic_batch(2, (32, 64), 2, 80)
    losses = model.train()(**model.data_preprocessor(batch, True), mode='loss')
    with torch.no_grad():
        found = model.eval().test_step(batch)[0].pred_instances
    return total(losses).detach(), found.scores


def methods(part):
    """The names of the methods that MMDetection and mmcv give it."""
    classes = [cls for cls in type(part).__mro__ if cls.__module__.startswith(('mmdet', 'mmcv'))]
    found = {name for cls in classes for name, f in vars(cls).items() if inspect.isfunction(f)}
    found |= {'forward'} if isinstance(part, nn.Module) else set()
    return sorted(name for name in found if not name.startswith('__'))


def work_as_subclass(model, path, names, behind=None):
    """The result and the calls, when the part's class is one that overrides those methods.

    With `behind`, the overrides are in a subclass of that, which is the part's second base.
    """
    part, calls = part_of(model, path), Counter()
    own, base = type(part), behind or type(part)

    def override(name):
        def method(self, *args, **kwargs):
            calls[name] += 1
            return getattr(base, name)(self, *args, **kwargs)

        return method

    mine = type('Mine', (base,), {name: override(name) for name in names})
    part.__class__ = type('Both', (own, mine), {}) if behind else mine
    try:
        return work(model), calls
    finally:
        part.__class__ = own


@pytest.mark.parametrize('path', PARTS)
def test_every_method_that_stock_calls_is_called(models, path, either_path):
    stock, ours = models
    expected, calls = work_as_subclass(stock, path, methods(part_of(stock, path)))
    assert calls and len(expected[1])
    for name in calls:  # One at a time, or one override would hide the neglect of another.
        found, ours_calls = work_as_subclass(ours, path, [name])
        assert ours_calls[name], name
        assert_same(found, expected)


@pytest.mark.parametrize('path', ['', 'backbone', 'bbox_head', 'bbox_head.assigner'])
def test_so_is_every_method_of_a_second_base(models, path):
    stock, ours = models
    expected, calls = work_as_subclass(stock, path, methods(part_of(stock, path)))
    for name in calls:
        found, ours_calls = work_as_subclass(ours, path, [name], type(part_of(stock, path)))
        assert ours_calls[name], name
        assert_same(found, expected)


@pytest.mark.parametrize(
    ('kind', 'name'),
    [(ImgDataPreprocessor, 'forward'), (BaseModel, 'parse_losses'), (BboxOverlaps2D, '__call__')],
)
def test_a_patch_of_a_stock_class_is_called(models, monkeypatch, kind, name):
    calls, real = [], getattr(kind, name)
    monkeypatch.setattr(kind, name, lambda *args, **kw: calls.append(1) or real(*args, **kw))
    with gpu_path():
        outcome(models[1].train(), 1, (32, 64))
    assert calls


def test_a_patch_from_before_our_import_is_not_taken_for_stock():
    class Stock:
        loss, forward = RetinaHead.loss, RetinaHead.forward
        predict = torch.no_grad()(lambda self: None)

    Stock.loss = functools.wraps(Stock.loss)(lambda self: None)
    part, names = record_methods(Stock)(), ('loss', 'forward', 'predict')
    expected = ['Stock overrides loss', 'Stock overrides predict']
    assert [*overrides(part, *names)] == [*foreign_methods(part, *names)] == expected


def test_every_hook_sees_what_it_would_in_stock(models, either_path):
    def seen(model, name):
        outputs = []
        hook = part_of(model, name).register_forward_hook(
            lambda _, given, out: outputs.append(out.clone() if torch.is_tensor(out) else None)
        )
        work(model)
        hook.remove()
        return outputs

    alike = ('backbone.layer1', 'backbone.layer2.1', 'backbone.layer2.2', 'backbone.layer2.3')
    alike += ('backbone.layer3', 'backbone.layer4', 'neck.', 'bbox_head.cls_convs.', 'data_pre')
    for name, _ in models[0].named_modules():
        if not name.startswith(alike) and not any(f'convs.{i}' in name for i in (1, 2, 3)):
            assert_same(*(seen(model, name) for model in reversed(models)))


def test_grad_cam_and_a_flop_counter_agree_with_stock(models, either_path):
    found = []
    for model in models:
        maps, layer = [], model.bbox_head.reg_convs[-1]
        hook = layer.register_full_backward_hook(lambda _, a, slope: maps.append(slope[0]))  # noqa: B023
        outcome(model.train(), 1, (64, 64))
        hook.remove()
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            model.eval().test_step(synthetic_batch(1, (64, 64), 0, 80))
        found.append((sorted(maps, key=lambda each: (each.numel(), each.sum())), counter))
    assert_same(found[1][0], found[0][0])
    assert len(found[0][0]) == 5 and found[0][1].get_total_flops() == found[1][1].get_total_flops()


def test_another_activation_or_a_wrapped_forward_is_not_bypassed():
    stock, ours, _ = stock_and_ours()
    for model in (stock, ours):
        model.backbone.layer2[1].relu = model.bbox_head.reg_convs[0].activate = nn.SiLU()
        conv = model.backbone.layer3[0].conv1
        conv.forward = lambda x, plain=conv.forward: 2 * plain(x)
    with gpu_path():
        assert_same(outcome(ours), outcome(stock))
    assert_same(outcome(ours), outcome(stock))


class Halved(PriorRetinaHead):
    def loss_by_feat_single(self, *args, **kwargs):
        of_class, of_box = super().loss_by_feat_single(*args, **kwargs)
        return of_class / 2, of_box


class Replaced(PriorRetinaHead):
    def loss_by_feat_single(self, cls_score, bbox_pred, *args, **kwargs):
        return cls_score.mean(), bbox_pred.mean()


@pytest.mark.parametrize(
    'settings',
    [
        {},
        dict(soft_target='anchor_iou', label_smoothing=0.1),
        dict(loss_cls=dict(type='QualityFocalLoss'), soft_target='iou'),
        dict(
            soft_target='iou',
            train_cfg=dict(assigner=dict(type='IgnoreStateAssigner', adaptive_topk=9)),
            **GIOU,
        ),
    ],
    ids=str,
)
def test_an_override_changes_what_it_says_and_nothing_else(settings, log):
    batch = samples(3)
    batch[2].gt_instances = batch[2].gt_instances[:0]
    plain, _ = head_outcome(make_head(**settings), batch)
    head = make_head(**settings, type=Halved)
    for _ in range(2):
        assert_same(head_outcome(head, batch)[0], {**plain, 'loss_cls': plain['loss_cls'] / 2})
    assert log.text.count('losses falls back, because Halved overrides loss_by_feat_single') == 1


@pytest.mark.parametrize(
    ('kind', 'settings', 'name'),
    [
        (Halved, dict(ignore_background_above=0.3), 'ignore_background_above'),
        (Halved, dict(padding='center'), 'padding'),
        (Halved, dict(train_cfg=dict(miner=dict(type='OHEMAnchorMiner'))), 'miner'),
        (Halved, dict(train_cfg=dict(assigner=dict(type='ATSSAssigner', topk=9))), 'ATSSAssigner'),
        (Replaced, dict(soft_target='iou'), 'soft_target'),
        (Replaced, dict(label_smoothing=0.1), 'label_smoothing'),
    ],
)
def test_a_setting_that_an_override_would_drop_is_refused(kind, settings, name):
    with pytest.raises(UserError, match=f'{name}.*{kind.__name__} overrides loss_by_feat_single'):
        make_head(**settings, type=kind).loss(features(), samples())


class Rewritten(PriorRetinaHead):
    def loss_by_feat(self, *args):
        return RetinaHead.loss_by_feat(self, *args)


class Wrapped(PriorRetinaHead):
    def loss_by_feat(self, *args):
        return super().loss_by_feat(*args)


@pytest.mark.parametrize(
    'settings',
    [
        dict(ignore_background_above=0.3),
        dict(padding='center'),
        dict(guided_loss=True),
        dict(train_cfg=dict(miner=dict(type='OHEMAnchorMiner'))),
    ],
    ids=str,
)
def test_so_is_one_that_a_new_loss_by_feat_would_drop(settings):
    with pytest.raises(UserError, match=f'{[*settings][0]}.*Rewritten overrides loss_by_feat with'):
        make_head(**settings, type=Rewritten).loss(features(), samples())
    heads = make_head(**settings, type=Wrapped), make_head(**settings)
    assert_same(*(head_outcome(head, samples()) for head in heads))


def test_a_new_loss_by_feat_keeps_the_soft_targets_of_the_steps_that_it_calls():
    heads = make_head(soft_target='iou', type=Rewritten), make_head(soft_target='iou')
    assert_same(*(head_outcome(head, samples())[0] for head in heads))


def test_an_assigner_may_change_labels_and_a_generator_its_anchors(either_path):
    class Shifted(IgnoreStateAssigner):
        def assign(self, *args, **kwargs):
            result = super().assign(*args, **kwargs)
            result.labels = torch.where(result.labels >= 0, (result.labels + 1) % 3, -1)
            return result

    class Growing(AnchorGenerator):
        growth = 1.0

        def single_level_grid_priors(self, *args, **kwargs):
            return super().single_level_grid_priors(*args, **kwargs) * self.growth

    assigner = dict(type=Shifted, min_pos_iou=0.01)
    anchors = dict(type=Growing, strides=[8, 16, 32, 64, 128], ratios=[1.0], scales=[4])
    ours, stock = (
        make_head(*parts, train_cfg=dict(assigner=assigner), anchor_generator=anchors)
        for parts in ((), (STOCK,))
    )
    for growth in (1.0, 1.2):
        ours.prior_generator.growth = stock.prior_generator.growth = growth
        assert_same(head_outcome(ours, samples()), head_outcome(stock, samples()))


def test_another_iou_calculator_is_used():
    class Generous:
        def __call__(self, boxes, anchors):
            return torch.ones(len(boxes), len(anchors))

    assigner = IgnoreStateAssigner(iou_calculator=dict(type=Generous))
    priors = InstanceData(priors=torch.tensor([[900.0, 900, 910, 910]]))
    assert assigner.assign(priors, samples(boxes=1)[0].gt_instances).gt_inds.tolist() == [1]


@pytest.mark.parametrize(
    ('loss_bbox', 'reason'),
    [
        (dict(type='L1Loss', reduction='sum'), "loss_bbox has reduction='sum'"),
        (dict(type='MSELoss'), 'loss_bbox is MSELoss'),
    ],
)
def test_the_box_loss_gives_its_real_reason_to_fall_back(loss_bbox, reason):
    head = make_head(loss_bbox=loss_bbox)
    assert next(box_loss_obstacles(head)) == reason
