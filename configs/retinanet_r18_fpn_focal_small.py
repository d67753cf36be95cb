# Sized for a laptop and a few hundred images: a narrow head, 384 px, minutes on a CPU.
_base_ = './retinanet_r18_fpn_focal.py'

model = dict(
    type='FastRetinaNet',  # So that a config that inherits this can set compile_convs.
    neck=dict(out_channels=64),
    bbox_head=dict(
        in_channels=64,
        feat_channels=64,
        stacked_convs=2,
        anchor_generator=dict(octave_base_scale=3),
    ),
)

train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations', with_bbox=True),
    dict(type='Resize', scale=(384, 288), keep_ratio=True),
    dict(type='RandomFlip', prob=0.5, direction='horizontal'),
    dict(type='RandomFlip', prob=0.5, direction='vertical'),
    dict(type='PackDetInputs'),
]
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale=(384, 288), keep_ratio=True),
    dict(type='LoadAnnotations', with_bbox=True),
    dict(
        type='PackDetInputs',
        meta_keys=('img_id', 'img_path', 'ori_shape', 'img_shape', 'scale_factor'),
    ),
]
del _base_.train_dataloader.num_workers  # None on a CPU, and a few on a GPU.
no_workers = dict(num_workers=0, persistent_workers=False)
train_dataloader = dict(
    batch_size=4, dataset=dict(pipeline=train_pipeline), persistent_workers=False
)
val_dataloader = dict(dataset=dict(pipeline=test_pipeline), **no_workers)
test_dataloader = dict(dataset=dict(pipeline=test_pipeline), **no_workers)
tta_pipeline = None  # --tta flips only: stock's scales are for 800 px models.

train_cfg = dict(max_epochs=8)
optim_wrapper = dict(optimizer=dict(lr=1e-3), clip_grad=dict(max_norm=10))
auto_scale_lr = dict(base_batch_size=4)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.04, by_epoch=False, begin=0, end=100),
    dict(type='CosineAnnealingLR', by_epoch=True, begin=0, end=8, convert_to_iter_based=True),
]
default_hooks = dict(logger=dict(interval=20))
