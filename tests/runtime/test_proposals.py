"""A two-stage detector's crowd is not cut by its proposals."""

import numpy as np
import pytest
import torch
from helpers.datasets import csv_text, write
from mmdet.registry import MODELS
from PIL import Image

import retina_plugin as rp
from retina_plugin.config.catalog import load_config
from retina_plugin.modelfile.file import ModelFile, portable_config, save_model

CELLS = 32**2 + 16**2 + 8**2 + 4**2 + 2**2


def two_stages(path, objectness):
    """It proposes a tiny box at each cell, has room for 30, and takes each for an object."""
    cfg = load_config('mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py')
    cfg.merge_from_dict(
        {
            'model.backbone': dict(depth=18, base_channels=4, stem_channels=4, init_cfg=None),
            'model.neck': dict(in_channels=[4, 8, 16, 32], out_channels=8),
            'model.rpn_head': dict(in_channels=8, feat_channels=8),
            'model.rpn_head.anchor_generator': dict(scales=[0.5], ratios=[1.0]),
            'model.roi_head.bbox_roi_extractor.out_channels': 8,
            'model.roi_head.bbox_head': dict(in_channels=8, fc_out_channels=8, num_classes=1),
            'model.test_cfg.rpn': dict(nms_pre=30, max_per_img=30),
            'test_dataloader.dataset.pipeline.1.scale': (128, 128),
        }
    )
    model = MODELS.build(cfg.model)
    with torch.no_grad():
        for values in model.parameters():
            values.zero_()
        model.rpn_head.rpn_cls.bias += objectness
        model.roi_head.bbox_head.fc_cls.bias[0] = 5
    save_model(path, ModelFile(model.state_dict(), ['dot'], portable_config(cfg)))
    return path


@pytest.mark.parametrize(('objectness', 'count'), [(3, CELLS), (-3, 30)])
def test_every_likely_anchor_is_proposed(tmp_path, objectness, count):
    model = two_stages(tmp_path / 'model.pth', objectness)
    Image.fromarray(np.zeros((128, 128, 3), np.uint8)).save(image := tmp_path / 'a.jpg')
    data = write(tmp_path / 'test.csv', csv_text({'a': [('dot', 3, 3, 5, 5)]}))
    assert len(rp.Detector(model)(image)) == count
    scored = rp.evaluate(model, data=data, work_dir=tmp_path / 'out')
    assert scored.metrics['coco/counted/dot'] == count
    assert len(rp.Detector(model, max_detections=100)(image)) == 30  # As MMDetection has it.
