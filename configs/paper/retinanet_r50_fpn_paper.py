# The recipe of Lin et al. (2017): SGD, batch 16, 90,000 steps, 600 px, flips only.
_base_ = '../retinanet_r50_fpn_focal.py'

model = dict(
    # The paper starts from MSRA's ImageNet weights, which expect BGR input and frozen norms.
    data_preprocessor=dict(mean=[103.53, 116.28, 123.675], std=[1.0, 1.0, 1.0], bgr_to_rgb=False),
    backbone=dict(
        style='caffe',
        norm_cfg=dict(requires_grad=False),
        init_cfg=dict(checkpoint='open-mmlab://detectron2/resnet50_caffe'),
    ),
    neck=dict(relu_before_extra_convs=True),  # P7 = conv(ReLU(P6))
    bbox_head=dict(loss_bbox=dict(type='SmoothL1Loss', beta=1 / 9)),
)

train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[2]['scale'] = test_pipeline[1]['scale'] = (1000, 600)
train_dataloader = dict(dataset=dict(pipeline=train_pipeline), sampler=dict(type='InfiniteSampler'))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = dict(dataset=dict(pipeline=test_pipeline))

train_cfg = dict(_delete_=True, type='IterBasedTrainLoop', max_iters=90000, val_interval=10000)
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type='SGD', lr=0.01, momentum=0.9, weight_decay=1e-4),
    paramwise_cfg=None,
)
param_scheduler = [
    # The paper's text has no warm-up, but its released code does.
    dict(type='LinearLR', start_factor=1 / 3, by_epoch=False, begin=0, end=500),
    dict(type='MultiStepLR', by_epoch=False, begin=0, end=90000, milestones=[60000, 80000]),
]
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=10000))
log_processor = dict(by_epoch=False)
