Models:
  - Config: configs/retinanet_r18_fpn_focal_small.py
