# A network too small to learn much, for kills.py and memory.py, which test what surrounds it.
_base_ = 'retina_plugin::_base_/runtime.py'

model = dict(
    backbone=dict(type='FoldedResNet', depth=18, base_channels=4, init_cfg=None, frozen_stages=-1),
    neck=dict(in_channels=[4, 8, 16, 32], out_channels=8),
    bbox_head=dict(
        type='PriorRetinaHead',
        in_channels=8,
        feat_channels=8,
        stacked_convs=1,
        loss_cls=dict(type='CutoffFocalLoss'),
    ),
    train_cfg=dict(assigner=dict(type='IgnoreStateAssigner')),
)
train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations', with_bbox=True),
    dict(type='RandomResize', scale=[(64, 64), (224, 224)]),
    dict(type='RandomFlip', prob=0.5),
    dict(type='PackDetInputs'),
]
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale=(128, 128), keep_ratio=True),
    dict(type='PackDetInputs'),
]
no_workers = dict(num_workers=0, persistent_workers=False)
train_dataloader = dict(dataset=dict(pipeline=train_pipeline), **no_workers)
val_dataloader = dict(dataset=dict(pipeline=test_pipeline), batch_size=8, **no_workers)
test_dataloader = val_dataloader
optim_wrapper = dict(optimizer=dict(_delete_=True, type='AdamW', lr=1e-3))
custom_hooks = [dict(type='EMAHook', momentum=0.01)]
randomness = dict(seed=0)
