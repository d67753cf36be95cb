# DINOv2-S in one pass, with small training windows and only its last 4 blocks trained.
_base_ = './retinanet_dinov2_fpn_focal.py'

model = dict(
    backbone=dict(trained_blocks=4, mixed_channels=256, window=256, reach=640),
    neck=dict(in_channels=[128, 256, 256]),
    bbox_head=dict(
        norm_cfg=dict(_delete_=True, type='CellNorm'),
        anchor_generator=dict(octave_base_scale=4),
        loss_bbox=dict(loss_weight=1.0),
    ),
)
optim_wrapper = dict(
    paramwise_cfg=dict(custom_keys={'backbone.net': dict(lr_mult=0.1, block=128)}, decay_rate=0.8)
)

# A transformer's cost is in its pixels, so it gets fewer, and more of those are on objects.
train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[2].update(scale=(576, 576), crop_size=256, zoom=(0.65, 1.4), on_object=0.75)
test_pipeline[1].update(scale=(576, 576))
train_dataloader = dict(
    sampler=dict(type='RareClassSampler'), dataset=dict(pipeline=train_pipeline)
)
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
auto_window = 1.2  # The window grows to this many times the larger objects.
auto_epochs = dict(images=450)
