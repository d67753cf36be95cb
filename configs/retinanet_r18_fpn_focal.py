# The main config with ResNet-18.
_base_ = './retinanet_r50_fpn_focal.py'

model = dict(
    backbone=dict(depth=18, init_cfg=dict(checkpoint='hf://timm/resnet18.a1_in1k')),
    neck=dict(in_channels=[64, 128, 256, 512]),
)
