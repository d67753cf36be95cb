"""Narrow copies of whole detectors, for comparing ours with stock."""

import torch
from mmdet.registry import MODELS

from retina_plugin.benchmarking.synthetic import synthetic_batch
from retina_plugin.config.catalog import load_config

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


def outcome(model, images=2, size=(128, 160), boxes=4):
    batch = synthetic_batch(images, size, boxes, 80)
    torch.manual_seed(0)
    loss, parts = model.parse_losses(model(**model.data_preprocessor(batch, True), mode='loss'))
    grads = torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])
    return {name: value for name, value in parts.items() if 'loss' in name}, grads


def stock_and_ours():
    (stock, _), (ours, cfg) = narrow(RETINANET), narrow('retinanet_r50_fpn_focal')
    stock.init_weights()
    for name, value in stock.backbone.state_dict().items():
        if 'bn' in name and value.is_floating_point():  # Give the fold something to fold.
            value.uniform_(0.3, 0.6) if name.endswith(('weight', 'var')) else value.normal_(0, 0.1)
    ours.load_state_dict(stock.state_dict(), strict=True)
    stock.load_state_dict(ours.state_dict(), strict=True)
    return stock.train(), ours.train(), cfg
