# keras-retinanet's assignment and loss rules, on the paper's recipe.
_base_ = './retinanet_r50_fpn_paper.py'

model = dict(
    bbox_head=dict(
        padding='center',  # An anchor is ignored if its centre is past the image.
        loss_cls=dict(quality=False),  # The cutoff picks the branch for every soft target.
        anchor_generator=dict(center_offset=0.5),
    ),
    train_cfg=dict(assigner=dict(neg_iou_inclusive=True, match_low_quality=False)),
)
