import pytest
import torch
from mmengine.registry import init_default_scope

import retina_plugin  # noqa: F401  (mmdet.models can't be imported without it)

torch.set_num_threads(1)  # The tests run in parallel, and their tensors are small.

TINY = """
_base_ = 'retina_plugin::retinanet_r18_fpn_focal_small.py'

model = dict(
    backbone=dict(base_channels=8, init_cfg=None, frozen_stages=-1, norm_eval=False),
    neck=dict(in_channels=[8, 16, 32, 64], out_channels=8),
    bbox_head=dict(in_channels=8, feat_channels=8, stacked_convs=1),
)
train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[2]['scale'] = test_pipeline[1]['scale'] = (64, 64)
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
"""


@pytest.fixture(scope='session')
def tiny_config(tmp_path_factory):
    """The path of the small config, cut down to train in moments with no download."""
    path = tmp_path_factory.mktemp('config') / 'tiny.py'
    path.write_text(TINY)
    return path


@pytest.fixture(autouse=True)
def seeded_in_mmdet_scope():
    init_default_scope('mmdet')
    torch.manual_seed(0)
