# RetinaNet with ResNet-50 and FPN on COCO: 12 epochs at 800 px, from the A1 ImageNet weights.
_base_ = './_base_/runtime.py'

model = dict(
    type='ChannelsLastRetinaNet',
    data_preprocessor=dict(type='BatchedDetDataPreprocessor'),
    backbone=dict(
        type='FoldedResNet',
        init_cfg=dict(type='Pretrained', checkpoint='hf://timm/resnet50.a1_in1k'),
    ),
    bbox_head=dict(
        type='PriorRetinaHead',
        prior_prob=0.01,
        loss_cls=dict(type='CutoffFocalLoss', gamma=2.0, alpha=0.25, cutoff=0.5),
    ),
    train_cfg=dict(assigner=dict(type='IgnoreStateAssigner', ignore_iof_thr=0.5)),
)

# The A1 weights train well with AdamW, and badly with SGD. The rate is for a batch of 16.
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type='AdamW', lr=1e-4, weight_decay=0.05),
    constructor='MergedGroupsConstructor',
    paramwise_cfg=dict(norm_decay_mult=0.0, bypass_duplicate=True),
)

val_dataloader = dict(batch_size=8)
test_dataloader = dict(batch_size=8)
