# Stock RetinaNet on COCO, with this package's data reader, scoring and training safeguards.
_base_ = 'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py'

custom_imports = dict(imports=['retina_plugin'])
runner_type = 'RetinaRunner'

# Images with no objects stay in, as background examples.
train_dataloader = dict(dataset=dict(type='RetinaDataset', filter_cfg=None))
val_dataloader = dict(dataset=dict(type='RetinaDataset'))
test_dataloader = dict(dataset=dict(type='RetinaDataset'))
val_evaluator = dict(_delete_=True, type='RetinaMetric')
test_evaluator = dict(_delete_=True, type='RetinaMetric')

train_cfg = dict(type='ResumableEpochLoop')
val_cfg = dict(type='UnpaddedValLoop')  # Scores don't depend on the batch size.
test_cfg = dict(type='UnpaddedTestLoop')
optim_wrapper = dict(type='GuardedOptimWrapper')
auto_scale_lr = dict(enable=True)
fit_warmup = True  # Warm-up takes at most a tenth of the run.

# What `retina train` chooses on a GPU, unless a flag or a config that inherits this one has.
auto_amp = True  # Float16, on a card with tensor cores.
auto_batch = dict(memory=0.85, steps=1000)  # The most that fits, and leaves that many steps.
auto_workers = True

default_hooks = dict(
    checkpoint=dict(type='SafeCheckpointHook', max_keep_ckpts=3),
    divergence=dict(type='DivergenceHook'),
    interrupt=dict(type='InterruptHook'),
    buffers=dict(type='SameBuffersHook'),
    val_loss=dict(type='ValLossHook'),
    best_model=dict(type='BestModelHook'),
    curves=dict(type='CurvesHook'),
)
env_cfg = dict(dist_cfg=dict(timeout=600))  # Seconds that a rank waits for a silent one.
