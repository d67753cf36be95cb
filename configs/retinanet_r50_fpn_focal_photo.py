# The photo recipe for a GPU: larger windows, and the ResNet-50 that DETR trained on COCO.
_base_ = './retinanet_r18_fpn_focal_photo.py'

model = dict(
    backbone=dict(
        depth=50,
        norm_eval=True,
        init_cfg=dict(
            checkpoint='hf://facebook/detr-resnet-50', prefix='model.backbone.conv_encoder.model.'
        ),
    ),
    neck=dict(in_channels=[256, 512, 1024, 2048]),
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={'backbone': dict(lr_mult=0.1)}))

train_pipeline = _base_.train_pipeline
train_pipeline[2]['crop_size'] = 512
train_dataloader = dict(
    dataset=dict(pipeline=train_pipeline), num_workers=4, persistent_workers=True
)
