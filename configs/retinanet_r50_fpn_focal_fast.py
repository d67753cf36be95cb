# The main ResNet-50 COCO config, whose network `model.compile_convs=True` compiles.
_base_ = './retinanet_r50_fpn_focal.py'

model = dict(type='FastRetinaNet')
