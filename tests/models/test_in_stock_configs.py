"""Whole detectors: ours against stock, and one of our parts in a stock config."""

import copy

import pytest
import torch
from helpers.heads import assert_same
from mmdet.registry import MODELS
from mmengine.optim import build_optim_wrapper

from retina_plugin.config.catalog import load_config
from retina_plugin.experiments.synthetic import synthetic_batch

RETINANET = 'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py'
RPN = 'mmdet::rpn/rpn_r50_fpn_1x_coco.py'


def narrow(name, changes=None):
    """The config's ResNet-50 detector, with fewer channels."""
    cfg = load_config(name)
    cfg.merge_from_dict(changes or {})
    cfg.model.backbone.update(base_channels=4, init_cfg=None, zero_init_residual=False)
    cfg.model.neck.update(in_channels=[16, 32, 64, 128], out_channels=32)
    cfg.model.get('bbox_head', cfg.model.get('rpn_head')).update(in_channels=32, feat_channels=32)
    torch.manual_seed(0)
    return MODELS.build(cfg.model), cfg


def outcome(model, images=2, size=(128, 160)):
    batch = synthetic_batch(images, size, 4, 80)
    torch.manual_seed(0)
    loss, parts = model.parse_losses(model(**model.data_preprocessor(batch, True), mode='loss'))
    grads = torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])
    return {name: value for name, value in parts.items() if 'loss' in name}, grads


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


def stock_and_ours():
    (stock, _), (ours, cfg) = narrow(RETINANET), narrow('retinanet_r50_fpn_focal')
    stock.init_weights()
    for name, value in stock.backbone.state_dict().items():
        if 'bn' in name and value.is_floating_point():  # Give the fold something to fold.
            value.uniform_(0.3, 0.6) if name.endswith(('weight', 'var')) else value.normal_(0, 0.1)
    ours.load_state_dict(stock.state_dict(), strict=True)
    stock.load_state_dict(ours.state_dict(), strict=True)
    return stock.train(), ours.train(), cfg


def test_same_losses_and_gradients_as_stock():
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


def test_folding_skips_the_norms_but_never_a_hook(monkeypatch):
    backbone, calls, x = stock_and_ours()[1].backbone, [], torch.randn(1, 3, 128, 128)
    forward = backbone.norm1.forward
    monkeypatch.setattr(backbone.norm1, 'forward', lambda x: calls.append('norm') or forward(x))
    folded = backbone(x)
    assert not calls
    backbone.layer4.register_forward_hook(lambda *_: calls.append('hook'))
    assert_same(backbone(x), folded)
    assert calls == ['norm', 'hook']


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
    assert fast.neck.fpn_convs[0].conv.weight.is_contiguous(memory_format=torch.channels_last)
