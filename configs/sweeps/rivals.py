# Focal loss and its rivals under the paper's imbalance, on a small model trained by plain SGD.
_base_ = '../retinanet_r18_fpn_focal_small.py'

model = dict(
    # The A1 weights of our other configs train badly with SGD.
    backbone=dict(init_cfg=dict(checkpoint='hf://timm/resnet18.tv_in1k')),
    bbox_head=dict(
        anchor_generator=dict(octave_base_scale=1.5),  # From 12 px.
        norm_cfg=dict(type='GN', num_groups=16),  # Without it, SGD learns little in so few steps.
    ),
    test_cfg=dict(score_thr=0.001),  # Each loss has its own range of scores, and none is cut.
)

train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
del train_pipeline[4]  # The flip upside down.
train_pipeline[2].scale = test_pipeline[1].scale = (384, 384)
train_dataloader = dict(batch_size=8, dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
auto_views = False

# Adam and clipping would each hide a loss's unruly gradients.
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type='SGD', lr=0.005, momentum=0.9, weight_decay=1e-4),
    clip_grad=None,
)
auto_scale_lr = dict(base_batch_size=8)
train_cfg = dict(max_epochs=54, val_interval=1000)  # Only the last epoch is scored.
param_scheduler = [
    dict(type='LinearLR', start_factor=0.01, by_epoch=False, begin=0, end=300),
    dict(type='CosineAnnealingLR', by_epoch=True, begin=0, end=54, convert_to_iter_based=True),
]
default_hooks = dict(val_loss=None, curves=None)

sweep = {
    'focal loss': {},
    'cross entropy': {'model.bbox_head.loss_cls': dict(gamma=0.0, alpha=0.75)},
    'cross entropy, no prior': {
        'model.bbox_head.loss_cls': dict(gamma=0.0, alpha=0.75),
        'model.bbox_head.prior_prob': None,
    },
    'OHEM': {
        'model.bbox_head.loss_cls': dict(gamma=0.0, alpha=0.75),
        'model.train_cfg.miner': dict(type='OHEMAnchorMiner', batch_size=128, nms_iou=0.5),
    },
    'GHM': {
        'model.bbox_head.loss_cls': dict(
            _delete_=True, type='BatchedGHMC', bins=30, momentum=0.75, use_sigmoid=True
        ),
        'model.bbox_head.loss_bbox': dict(
            _delete_=True, type='BatchedGHMR', mu=0.02, bins=10, momentum=0.7, loss_weight=10
        ),
    },
    'Sampling-Free': {
        'model.bbox_head.loss_cls': dict(gamma=0.0, alpha=0.75),
        'model.bbox_head.guided_loss': True,
        'model.bbox_head.prior_prob': 'data',
    },
}
