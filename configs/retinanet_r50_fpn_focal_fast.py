# Not the fast recipe: the main COCO config, which `model.compile_convs=True` compiles.
_base_ = './retinanet_r50_fpn_focal.py'

model = dict(type='FastRetinaNet')
