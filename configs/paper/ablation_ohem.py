# Table 1d: cross entropy on mined anchors, against focal loss on all of them.
_base_ = './retinanet_r101_fpn_paper.py'

sweep = {
    **{
        f'OHEM{" 1:3" if ratio else ""}, batch {batch}, NMS {nms}': {
            'model.bbox_head.loss_cls': dict(gamma=0.0, alpha=None),
            'model.train_cfg.miner': dict(
                type='OHEMAnchorMiner', batch_size=batch, nms_iou=nms, neg_pos_ratio=ratio
            ),
        }
        for nms, ratio in [(0.7, None), (0.5, None), (0.5, 3)]
        for batch in (128, 256, 512)
    },
    'focal': {},
}
