"""Small heads and batches, for comparing ours with stock."""

import torch
from mmdet.registry import MODELS
from mmengine import ConfigDict

from retina_plugin.benchmarking.synthetic import synthetic_batch

SIZE = (160, 224)
STRIDES = (8, 16, 32, 64, 128)
STOCK = dict(head='RetinaHead', loss='FocalLoss', assigner='MaxIoUAssigner')
OURS = dict(head='PriorRetinaHead', loss='CutoffFocalLoss', assigner='IgnoreStateAssigner')


def make_head(parts=OURS, train_cfg=None, **settings):
    cfg = ConfigDict(
        type=parts['head'],
        num_classes=3,
        in_channels=4,
        feat_channels=4,
        stacked_convs=2,
        loss_cls=dict(type=parts['loss'], use_sigmoid=True),
        loss_bbox=dict(type='L1Loss'),
        train_cfg=dict(
            assigner=dict(
                type=parts['assigner'], pos_iou_thr=0.5, neg_iou_thr=0.4, ignore_iof_thr=0.5
            ),
            allowed_border=-1,
            pos_weight=-1,
        ),
        test_cfg=dict(
            nms_pre=50,
            min_bbox_size=0,
            score_thr=0.05,
            nms=dict(type='nms', iou_threshold=0.5),
            max_per_img=100,
        ),
    )
    cfg = ConfigDict({**cfg, **settings, 'train_cfg': {**cfg.train_cfg, **(train_cfg or {})}})
    torch.manual_seed(1)
    head = MODELS.build(cfg)
    torch.manual_seed(2)
    for weights in head.parameters():
        torch.nn.init.normal_(weights, std=0.2)
    return head


def features(images=2, size=SIZE, channels=4):
    generator = torch.Generator().manual_seed(3)
    shapes = [(images, channels, -(-size[0] // s), -(-size[1] // s)) for s in STRIDES]
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]


def samples(images=2, boxes=3, size=SIZE):
    return synthetic_batch(images, size, boxes, 3)['data_samples']


def total(losses):
    return sum(sum(value) for name, value in losses.items() if 'loss' in name)


def outcome(head, batch, x=None):
    """The losses, and the gradient of every weight and feature."""
    x = x or features(len(batch), batch[0].ori_shape)
    losses = head.loss(x, batch)
    named = {name: torch.stack(value) for name, value in losses.items() if 'loss' in name}
    return named, torch.autograd.grad(total(losses), [*head.parameters(), *x])


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=2e-4, atol=2e-5)
