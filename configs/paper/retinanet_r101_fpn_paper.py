# The recipe of Lin et al. (2017) with ResNet-101.
_base_ = './retinanet_r50_fpn_paper.py'

model = dict(
    backbone=dict(depth=101, init_cfg=dict(checkpoint='open-mmlab://detectron2/resnet101_caffe'))
)
