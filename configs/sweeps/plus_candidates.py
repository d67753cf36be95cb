# What the plus recipes leave out, each tried alone on the small recipe with GIoU.
_base_ = '../retinanet_r18_fpn_focal_small.py'

train_cfg = dict(val_interval=1000)  # Score the last epoch alone, so that none is picked.

giou = {
    'model.bbox_head.reg_decoded_bbox': True,
    'model.bbox_head.loss_bbox': dict(type='GIoULoss', loss_weight=2.0),
}
load, annotations, resize, *flips_and_pack = _base_.train_pipeline
jitter_and_crop = [
    dict(type='RandomResize', scale=resize['scale'], ratio_range=(0.8, 1.25), keep_ratio=True),
    dict(type='RandomCrop', crop_size=resize['scale'], allow_negative_crop=True),
    dict(type='FilterAnnotations', min_gt_bbox_wh=(2, 2), keep_empty=False),
]
quality_focal = dict(_delete_=True, type='QualityFocalLoss', use_sigmoid=True, beta=2.0)

sweep = {
    'GIoU': giou,
    '+ live batch norm': {**giou, 'model.backbone.norm_eval': False},
    '+ quality focal loss': {
        **giou,
        'model.bbox_head.soft_target': 'iou',
        'model.bbox_head.loss_cls': quality_focal,
    },
    '+ adaptive matching': {
        **giou,
        'model.train_cfg.assigner': dict(
            _delete_=True, type='ATSSAssigner', topk=9, ignore_iof_thr=0.5
        ),
    },
    '+ EMA': {
        **giou,
        'custom_hooks': [dict(type='EMAHook', ema_type='ExpMomentumEMA', momentum=0.02, gamma=50)],
    },
    '+ scale jitter and crop': {
        **giou,
        'train_dataloader.dataset.pipeline': [load, annotations, *jitter_and_crop, *flips_and_pack],
    },
}
