"""Whole detectors: ours against stock, and one of our parts in a stock config."""

import copy

import pytest
import torch
from helpers.detectors import RETINANET, RPN, narrow, outcome, stock_and_ours
from helpers.heads import assert_same, features
from mmdet.registry import MODELS
from mmengine import ConfigDict, MessageHub
from mmengine.optim import build_optim_wrapper

from retina_plugin.benchmarking.synthetic import synthetic_batch
from retina_plugin.config.catalog import load_config


@pytest.mark.parametrize(
    ('name', 'key', 'part'),
    [
        (RETINANET, 'bbox_head.loss_cls', 'CutoffFocalLoss'),
        ('mmdet::atss/atss_r50_fpn_1x_coco.py', 'bbox_head.loss_cls', 'CutoffFocalLoss'),
        (
            'mmdet::fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py',
            'bbox_head.loss_cls',
            'CutoffFocalLoss',
        ),
        (RPN, 'rpn_head.loss_cls', 'CutoffFocalLoss'),
        (RETINANET, 'train_cfg.assigner', 'IgnoreStateAssigner'),
        (RPN, 'train_cfg.rpn.assigner', 'IgnoreStateAssigner'),
        (RETINANET, 'bbox_head', 'PriorRetinaHead'),
        (RETINANET, 'backbone', 'FoldedResNet'),
    ],
)
def test_changing_one_type_keeps_stock_results(name, key, part):
    stock, _ = narrow(name, {f'model.{key}.type': 'FocalLoss'} if 'Loss' in part else None)
    ours, _ = narrow(name, {f'model.{key}.type': part})
    # At scores of 0.12, objects and background both count. At 0.5, stock's own fp32 gradient in
    # ATSS is further from its float64 value than the tolerance.
    for weight_name, weights in [*stock.named_parameters(), *ours.named_parameters()]:
        if weight_name.endswith('_cls.bias'):
            torch.nn.init.constant_(weights, -2.0)
    assert_same(outcome(ours.train()), outcome(stock.train()))


def test_same_losses_and_gradients_as_stock(either_path):
    stock, ours, _ = stock_and_ours()
    assert_same(outcome(ours), outcome(stock))


def test_same_loss_curve_as_stock_over_20_steps():
    *models, cfg = stock_and_ours()
    data, curves = synthetic_batch(6, (96, 128), 4, 80), []
    for model in models:
        optimiser = build_optim_wrapper(
            model, {**copy.deepcopy(cfg.optim_wrapper), 'type': 'OptimWrapper'}
        )
        batches = [{k: v[2 * (step % 3) :][:2] for k, v in data.items()} for step in range(20)]
        curves.append(
            torch.tensor([model.train_step(b, optimiser)['loss'].item() for b in batches])
        )
    assert curves[0][18] < curves[0][0] - 0.01
    torch.testing.assert_close(*curves, rtol=1e-4, atol=0)


def test_the_fast_config_is_one_graph_for_all_sizes():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    shallow = {'model.bbox_head.stacked_convs': 1}
    fast, _ = narrow('retinanet_r50_fpn_focal_fast', {**shallow, 'model.compile_convs': True})
    plain, _ = narrow('retinanet_r50_fpn_focal', shallow)
    fast.backend = backend
    for images, size in [(2, (256, 256)), (2, (288, 416)), (3, (352, 160)), (1, (96, 128))]:
        assert_same(outcome(fast.train(), images, size), outcome(plain.train(), images, size))
    assert len(graphs) == 1


@pytest.mark.parametrize('processor', ['AVX2', 'AVX512'])
def test_the_layout_follows_the_device(processor, monkeypatch):
    def is_channels_last(model):
        return model.neck.fpn_convs[0].conv.weight.stride(1) == 1

    monkeypatch.setattr(torch.backends.cpu, 'get_cpu_capability', lambda: processor)
    stock, ours, _ = stock_and_ours()
    assert is_channels_last(ours) == (processor == 'AVX512')
    assert_same(outcome(ours), outcome(stock))
    assert is_channels_last(ours.to('meta'))
    for wanted in (True, False):
        model, _ = narrow('retinanet_r50_fpn_focal', {'model.channels_last': wanted})
        assert is_channels_last(model) == wanted == is_channels_last(model.to('meta'))


@pytest.mark.parametrize(
    'name',
    [
        'tood/tood_r50_fpn_1x_coco.py',
        'rtmdet/rtmdet_tiny_8xb32-300e_coco.py',
        'ld/ld_r18-gflv1-r101_fpn_1x_coco.py',
    ],
)
def test_the_quality_form_serves_the_heads_that_descend_from_gfl(name):
    model, found = load_config(f'mmdet::{name}').model, []
    head = dict(model.bbox_head, in_channels=32, feat_channels=32, train_cfg=model.train_cfg)
    shared = {key: value for key, value in head['loss_cls'].items() if key != 'beta'}
    ours = dict(shared, type='CutoffFocalLoss', quality=True, cutoff=0, alpha=None)
    if 'norm_cfg' in head:
        head['norm_cfg'] = dict(type='BN')
    MessageHub.get_current_instance().update_info('epoch', 12)  # TOOD starts with another loss.
    for loss in (ours, head['loss_cls']):
        torch.manual_seed(0)
        built = MODELS.build(ConfigDict(head, loss_cls=loss))
        built.init_weights()
        x = features(2, (96, 128), 32)[: built.prior_generator.num_levels]
        teacher = [[*map(torch.Tensor.detach, maps)] for maps in built(x)]
        batch = synthetic_batch(2, (96, 128), 4, 80)['data_samples']
        losses = built.loss(x, teacher, batch) if 'ld/' in name else built.loss(x, batch)
        of_class = torch.stack(losses['loss_cls'])
        found.append((of_class, torch.autograd.grad(of_class.sum(), x)))
    assert found[0][0].sum() > 0
    assert_same(*found)


def test_the_quality_form_stands_in_for_quality_focal_loss():
    name = 'gfl/gfl_r50_fpn_1x_coco.py'
    loss = dict(type='CutoffFocalLoss', use_sigmoid=True, quality=True, cutoff=0, alpha=None)
    ours, _ = narrow(f'mmdet::{name}', {'model.bbox_head.loss_cls': dict(loss, _delete_=True)})
    stock, _ = narrow(f'mmdet::{name}')
    for model in (ours, stock):
        torch.nn.init.constant_(model.bbox_head.gfl_cls.bias, -4.0)
    assert_same(outcome(ours.train()), outcome(stock.train()))
