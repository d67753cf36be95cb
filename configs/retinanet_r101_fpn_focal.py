# The main config with ResNet-101.
_base_ = './retinanet_r50_fpn_focal.py'

model = dict(backbone=dict(depth=101, init_cfg=dict(checkpoint='hf://timm/resnet101.a1_in1k')))
