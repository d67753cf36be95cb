"""Small models whose scores and boxes vary with the image, though they were never trained."""

import csv
import json

import numpy as np
import torch
from mmdet.registry import MODELS
from mmengine import ConfigDict, DefaultScope
from PIL import Image

from retina_plugin.config.catalog import load_config
from retina_plugin.modelfile.file import ModelFile, portable_config, save_model

CLASSES = ['cat', 'dog', 'πουλί']


def stock_config(changes=None):
    """Stock RetinaNet, narrowed, for images of up to 96 x 64."""
    cfg = load_config('mmdet::retinanet/retinanet_r18_fpn_1x_coco.py')
    cfg.merge_from_dict(
        {
            'model.backbone': dict(base_channels=4, stem_channels=4, init_cfg=None),
            'model.neck': dict(in_channels=[4, 8, 16, 32], out_channels=8),
            'model.bbox_head': dict(in_channels=8, feat_channels=8, stacked_convs=1, num_classes=3),
            'model.bbox_head.anchor_generator.octave_base_scale': 2,
            'model.test_cfg.nms_pre': 200,
            'test_dataloader.dataset.pipeline.1.scale': (96, 64),
        }
    )
    cfg.merge_from_dict(changes or {})
    return cfg


def lively_weights(model_cfg, bias=-4.0):
    """Random weights whose logits spread about `bias` with a deviation of 1.5."""
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope('mmdet'):
        model = MODELS.build(ConfigDict(model_cfg)).eval()
    head = model.bbox_head
    planes = [torch.from_numpy(picture(seed, 96, 64)).permute(2, 0, 1) for seed in range(4)]
    images = model.data_preprocessor(dict(inputs=planes))['inputs']
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, torch.nn.Conv2d):
                # Drawn in place, they would depend on the layout, and so on the processor.
                layer.weight.copy_(torch.nn.init.kaiming_normal_(torch.empty(layer.weight.shape)))
                if layer.bias is not None:
                    layer.bias.zero_()
        logits, deltas = head(model.extract_feat(images))
        gain = 1.5 / logits[0].std(dim=(0, 2, 3))
        head.retina_cls.weight *= gain[:, None, None, None]
        head.retina_cls.bias += bias - gain * logits[0].mean(dim=(0, 2, 3))
        head.retina_reg.weight *= 0.2 / deltas[0].std()
    return model.state_dict()


def save_lively_model(path, cfg=None, classes=CLASSES, thresholds=None, bias=-4.0):
    cfg = cfg or stock_config()
    file = ModelFile(
        lively_weights(cfg.model, bias), classes, portable_config(cfg), thresholds or {}
    )
    save_model(path, file)
    return str(path)


def picture(seed, width=120, height=90):
    """(H, W, 3) uint8 with patches of colour and some noise."""
    rng = np.random.default_rng(seed)
    patches = Image.fromarray(rng.integers(0, 240, (8, 10, 3), dtype=np.uint8))
    smooth = np.asarray(patches.resize((width, height), Image.Resampling.NEAREST))
    return smooth + rng.integers(0, 16, smooth.shape, dtype=np.uint8)


def save_picture(path, seed=0, width=120, height=90):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(picture(seed, width, height)).save(path)
    return str(path)


def read_predictions(folder):
    return json.loads((folder / 'predictions.json').read_text(encoding='utf-8'))


def table(path):
    with open(path, encoding='utf-8-sig', newline='') as file:
        return list(csv.reader(file))


def assert_same(found, expected):
    """Both hold the same detections, to rounding, and there are some."""
    assert len(found) == len(expected) > 0, (len(found), len(expected))
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-4)
    # Near-equal scores may come in either order.
    mine, theirs = (np.c_[each.boxes, each.labels, each.scores * 100] for each in (found, expected))
    assert np.abs(mine[:, None] - theirs).max(axis=2).min(axis=0).max() < 0.02


def save_geotiff(path, crs, transform):
    import rasterio

    with rasterio.open(path, 'w', 'GTiff', 120, 90, 3, crs, transform, 'uint8') as file:
        file.write(picture(0).transpose(2, 0, 1))
    return path
