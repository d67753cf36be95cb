# The main recipe with the small plus recipe's changes to the head: GIoU and IoU targets.
_base_ = './retinanet_r50_fpn_focal.py'

model = dict(
    bbox_head=dict(
        reg_decoded_bbox=True,
        loss_bbox=dict(type='GIoULoss', loss_weight=2.0),
        soft_target='iou',
    ),
)
