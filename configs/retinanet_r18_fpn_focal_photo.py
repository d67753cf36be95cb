# ResNet-18 for ordinary photographs, with nothing to tune. The three recipes are built on it.
_base_ = './retinanet_r18_fpn_focal.py'

model = dict(
    backbone=dict(frozen_stages=1, norm_eval=False),
    neck=dict(out_channels=96, add_extra_convs='on_output'),
    bbox_head=dict(
        in_channels=96,
        feat_channels=96,
        stacked_convs=2,
        norm_cfg=dict(type='GN', num_groups=16),
        anchor_generator=dict(octave_base_scale=5, scales_per_octave=1, ratios=[1.0]),
        reg_decoded_bbox=True,
        loss_bbox=dict(type='GIoULoss', loss_weight=2.0),
        soft_target='iou',
        voting=True,
        loss_cls=dict(alpha=None, cutoff=0.0, quality=True),
        bbox_coder=dict(target_stds=[0.1, 0.1, 0.2, 0.2]),
    ),
    train_cfg=dict(assigner=dict(adaptive_topk=9)),
    test_cfg=dict(score_thr=0.03, nms=dict(iou_threshold=0.6)),
)

train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations', with_bbox=True),
    dict(type='RandomView', scale=(640, 640), crop_size=320),
    dict(type='PackDetInputs'),
]
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale=(640, 640), keep_ratio=True),
    dict(type='LoadAnnotations', with_bbox=True),
    dict(
        type='PackDetInputs',
        meta_keys=('img_id', 'img_path', 'ori_shape', 'img_shape', 'scale_factor'),
    ),
]
del _base_.train_dataloader.num_workers  # None on a CPU, and a few on a GPU.
no_workers = dict(num_workers=0, persistent_workers=False)
train_dataloader = dict(
    batch_size=4,
    batch_sampler=None,  # Every window is square, so there is no need to group by shape.
    dataset=dict(pipeline=train_pipeline),
    persistent_workers=False,
)
val_dataloader = dict(dataset=dict(pipeline=test_pipeline), **no_workers)
test_dataloader = dict(dataset=dict(pipeline=test_pipeline), **no_workers)
tta_pipeline = None  # --tta flips only: stock's scales are for 800 px models.

auto_window = True  # Large objects get smaller images or a larger window, so that they fit in it.
train_cfg = dict(max_epochs=20)
# Fewer images get more epochs, and more get fewer: 450 images get 40.
auto_epochs = dict(epochs=20, images=1430)
optim_wrapper = dict(
    type='GuardedAmpOptimWrapper',
    dtype='auto',  # 16 bits where that is faster.
    optimizer=dict(type='ConvMuon', lr=1e-3),
    # block=0 is AdamW's step. Muon's would move a rare class as far as a common one.
    paramwise_cfg=dict(custom_keys={'retina_cls': dict(block=0)}),
    clip_grad=dict(max_norm=10),
)
auto_scale_lr = dict(base_batch_size=4)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.04, by_epoch=False, begin=0, end=100),
    dict(type='CosineAnnealingLR', by_epoch=True, begin=0, end=20, convert_to_iter_based=True),
]
default_hooks = dict(logger=dict(interval=20))
