"""The shipped kinds of model, narrowed, give the same detections once exported."""

import pytest
from helpers.deploy import assert_same, picture, save_lively_model, stock_config

from retina_plugin import Detector, export
from retina_plugin.config.catalog import load_config

pytestmark = pytest.mark.filterwarnings('ignore:The cap of')
IMAGES = [picture(0, 224, 160), picture(1, 70, 200), picture(2, 224, 160)]


def assert_exports(folder, cfg):
    model = save_lively_model(folder / 'model.pth', cfg)
    exported = export(model, folder / 'model.onnx')
    list(map(assert_same, *(Detector(file, threshold='all')(IMAGES) for file in (exported, model))))
    return exported


@pytest.mark.parametrize('lite', [False, True])
def test_a_vision_transformer_with_patches_of_14_takes_any_size(tmp_path, lite):
    cfg = load_config('retinanet_dinov2_fpn_focal' + '_lite' * lite)
    options = dict(embed_dim=16, depth=1, num_heads=2, img_size=56, init_values=1.0)
    cfg.merge_from_dict(
        {
            'model.backbone': dict(options=options, tapped_blocks=(0,), stem_channels=8, window=96),
            'model.backbone.reach': 192 if lite else None,
            'model.backbone.mixed_channels': 16 if lite else None,
            'model.neck': dict(in_channels=[16, 16, 16], out_channels=32),
            'model.bbox_head': dict(in_channels=32, feat_channels=32, num_classes=3),
            'model.bbox_head.norm_cfg': {} if lite else dict(type='GN', num_groups=2),
            'test_dataloader.dataset.pipeline.1.scale': (224, 224),
        }
    )
    assert_exports(tmp_path, cfg)


def test_the_fast_recipe_takes_any_size(tmp_path):
    cfg = load_config('fast')
    cfg.merge_from_dict(
        {'model.bbox_head.num_classes': 3, 'test_dataloader.dataset.pipeline.1.scale': (224, 224)}
    )
    assert_exports(tmp_path, cfg)


def test_torchvisions_anchors_follow_the_inputs_size(tmp_path):
    changes = {
        'model.bbox_head.anchor_generator.type': 'TorchvisionAnchors',
        'test_dataloader.dataset.pipeline.1.scale': (224, 160),
    }
    assert_exports(tmp_path, stock_config(changes))


def test_anchors_of_several_shapes_vote(tmp_path):
    cfg = load_config('retinanet_r18_fpn_focal_photo')
    cfg.merge_from_dict(
        {
            'model.bbox_head': dict(num_classes=3, anchor_generator=dict(ratios=[0.5, 2.0])),
            'test_dataloader.dataset.pipeline.1.scale': (224, 160),
        }
    )
    assert cfg.model.bbox_head.voting
    assert_exports(tmp_path, cfg)
