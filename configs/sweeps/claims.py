# The paper's claims, on a model small enough for a CPU. Each method has the paper's best settings.
_base_ = '../retinanet_r18_fpn_focal_small.py'

model = dict(backbone=dict(frozen_stages=4))  # The loss trains the pyramid and the head alone.
train_cfg = dict(val_interval=1000)  # Score the last epoch alone, so that none is picked.

sweep = {
    'focal': {},
    'balanced CE': {'model.bbox_head.loss_cls': dict(gamma=0.0, alpha=0.75)},
    'OHEM': {
        'model.bbox_head.loss_cls': dict(gamma=0.0, alpha=None),
        'model.train_cfg.miner': dict(type='OHEMAnchorMiner', batch_size=128, nms_iou=0.5),
    },
    'focal, no prior': {'model.bbox_head.prior_prob': None},
}
