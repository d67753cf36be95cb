# The default: DINOv2-S, which learns the most from few labels, reading each image in one pass.
_base_ = './retinanet_dinov2_fpn_focal.py'

model = dict(
    backbone=dict(trained_blocks=10, mixed_channels=256, reach=640),
    neck=dict(in_channels=[128, 256, 256]),
    bbox_head=dict(
        norm_cfg=dict(_delete_=True, type='CellNorm'),
        loss_bbox=dict(loss_weight=3.0),
    ),
)
optim_wrapper = dict(
    optimizer=dict(lr=7e-4),
    # The transformer learns gently. Higher rates lost about 2 AP.
    paramwise_cfg=dict(
        custom_keys={'backbone.net': dict(lr_mult=0.05, block=128)},
        decay_rate=0.78,
    ),
)

train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[2].update(scale=(576, 576), on_object=0.75, colour=(0.005, 0.2, 0.15))
test_pipeline[1].update(scale=(576, 576))
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
