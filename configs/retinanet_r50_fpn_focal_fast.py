# The main ResNet-50 COCO config, with its network compiled for long runs on an NVIDIA GPU.
_base_ = './retinanet_r50_fpn_focal.py'

model = dict(type='FastRetinaNet')
