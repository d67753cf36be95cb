# The fast recipe: EfficientNet-Lite0 under a narrow head, for the quickest predictions.
_base_ = './retinanet_r18_fpn_focal_photo.py'

model = dict(
    channels_last=True,  # Depthwise convolutions train faster so, even on a CPU with only AVX2.
    backbone=dict(
        _delete_=True,
        type='TimmBackbone',
        name='efficientnet_lite0',
        init_cfg=dict(type='Pretrained', checkpoint='hf://timm/efficientnet_lite0.ra_in1k'),
    ),
    neck=dict(in_channels=[40, 112, 320], start_level=0, out_channels=64),
    bbox_head=dict(in_channels=64, feat_channels=64),
)
# Its weights are smaller than the ResNet's, so a step of the same size changes them more.
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={'backbone': dict(lr_mult=0.7)}))
train_dataloader = dict(batch_size=16)
env_cfg = dict(keep_memory=True)  # On a CPU, its large feature maps are slow to allocate anew.
auto_epochs = dict(images=2800)  # 60 epochs for 450 images.
