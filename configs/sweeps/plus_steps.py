# From the small recipe to the small plus recipe. Each row adds to the last one that was kept.
_base_ = '../retinanet_r18_fpn_focal_small.py'

train_cfg = dict(val_interval=1000)  # Score the last epoch alone, so that none is picked.

giou = {
    'model.bbox_head.reg_decoded_bbox': True,
    'model.bbox_head.loss_bbox': dict(type='GIoULoss', loss_weight=2.0),
}
iou_targets = {**giou, 'model.bbox_head.soft_target': 'iou'}
group_norm = {'model.bbox_head.norm_cfg': dict(type='GN', num_groups=16)}

sweep = {
    'small': {},
    '+ GIoU': giou,
    '+ IoU targets': iou_targets,
    '+ GroupNorm': {**iou_targets, **group_norm},  # Not kept.
    '+ 512 px': {**iou_targets, 'image_size': 512},
}
