# The most accurate recipe, for a GPU: DINOv2-B, reading each image in overlapping windows.
_base_ = './retinanet_dinov2_fpn_focal.py'

model = dict(
    backbone=dict(
        name='vit_base_patch14_dinov2',
        trained_blocks=10,
        mixed_channels=384,
        init_cfg=dict(checkpoint='hf://facebook/dinov2-base'),
    ),
    neck=dict(in_channels=[128, 384, 384]),
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={'backbone.net': dict(lr_mult=0.05)}))
train_dataloader = dict(batch_size=8)
auto_epochs = dict(images=785)  # 28 epochs for 450 images.
