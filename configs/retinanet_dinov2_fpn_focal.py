# The default of release 0.3: DINOv2-S, reading each image in overlapping windows.
_base_ = './retinanet_r18_fpn_focal_photo.py'

model = dict(
    backbone=dict(
        _delete_=True,
        type='TimmBackbone',
        name='vit_small_patch14_dinov2',
        trained_blocks=8,
        tapped_blocks=(5, 8, 11),
        window=320,  # `retina train` keeps this equal to the pipeline's crop_size.
        init_cfg=dict(type='Pretrained', checkpoint='hf://facebook/dinov2-small'),
    ),
    neck=dict(in_channels=[128, 1152, 1152], start_level=0),
)
optim_wrapper = dict(
    paramwise_cfg=dict(
        # Muon's cost grows with `block`, and a transformer has many weights.
        custom_keys={'backbone.net': dict(lr_mult=0.08, block=64)},
        decay_rate=0.85,  # The earlier a block, the more slowly it learns.
    )
)
auto_epochs = dict(images=250, validations=2)  # 14 epochs for 450 images.
