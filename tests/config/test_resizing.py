import json

import numpy as np
import pytest
from helpers.deploy import picture, save_lively_model, save_picture, stock_config
from mmcv.transforms import Compose
from mmengine import Config, DefaultScope
from mmengine.dataset import pseudo_collate

from retina_plugin import Detector, export
from retina_plugin.compat import thin_images
from retina_plugin.config.resizing import apply_image_size, rule_of_pipeline
from retina_plugin.modelfile.file import load_model
from retina_plugin.runtime.images.resizing import ResizeRule, resize

FIT = dict(type='Resize', scale=(96, 64), keep_ratio=True)
PIPELINES = [
    [],
    [FIT],
    [FIT, dict(type='Pad', size=(96, 112), pad_val=dict(img=(10, 20, 30)))],
    [FIT, dict(type='Pad', pad_to_square=True, size_divisor=40, pad_val=114)],
    [dict(type='Pad', size_divisor=64, padding_mode='reflect')],
    [dict(type='Resize', scale=(80, 48), backend='pillow')],
    [dict(type='Resize', scale_factor=0.7, keep_ratio=True)],
    [dict(type='Resize', scale_factor=(0.5, 1.5))],
    [dict(type='FixScaleResize', scale=(97, 61), keep_ratio=True)],
    [dict(type='FixShapeResize', width=64, height=96, keep_ratio=True, pad_val=7)],
    [dict(type='FixShapeResize', width=64, height=96)],
    [dict(type='ResizeShortestEdge', scale=50, max_size=90, keep_ratio=True)],
]


def built(steps):
    thin_images.install()  # As our loader does.
    with DefaultScope.overwrite_default_scope('mmdet'):
        return Compose(steps)


@pytest.mark.parametrize('steps', PIPELINES, ids=str)
def test_the_rule_gives_the_pixels_and_factors_of_the_stock_steps(steps):
    rule, stock = rule_of_pipeline(steps) or ResizeRule(), built(steps)
    assert ResizeRule.from_dict(json.loads(json.dumps(rule.as_dict()))) == rule
    for size in [*np.random.default_rng(0).integers(20, 200, (30, 2)).tolist(), (900, 2), (2, 900)]:
        image = picture(0, *size)
        expected = stock(dict(img=image[..., ::-1].copy()))
        np.testing.assert_array_equal(resize(image, rule), expected['img'][..., ::-1])
        np.testing.assert_allclose(rule.factors(*size), expected.get('scale_factor', (1, 1)))


@pytest.mark.parametrize(
    'step',
    [
        FIT,
        dict(type='RandomResize', scale=(96, 64), ratio_range=(1.0, 1.0), keep_ratio=True),
        dict(type='RandomChoiceResize', scales=[(96, 64)], keep_ratio=True),
        dict(type='FixScaleResize', scale=(96, 64), keep_ratio=True),
        dict(type='Resize', scale_factor=0.012, keep_ratio=True),
    ],
    ids=str,
)
def test_a_strip_keeps_one_pixel(step):
    thin_images.install()
    assert built([step])(dict(img=picture(0, 8000, 8)))['img'].shape == (1, 96, 3)


@pytest.mark.parametrize('steps', [PIPELINES[index] for index in (0, 2, 9)], ids=str)
def test_a_config_that_pads_or_keeps_the_size_predicts_as_it_tests(tmp_path, steps):
    cfg, path = stock_config(), save_picture(tmp_path / 'a.png')
    load, *_, pack = cfg.test_dataloader.dataset.pipeline
    cfg.test_dataloader.dataset.pipeline = [load, *steps, pack]
    model = save_lively_model(tmp_path / 'model.pth', cfg)
    sample = built([load, *steps, pack])(dict(img_path=path, scale_factor=(1, 1)))
    (tested,) = load_model(model).build().test_step(pseudo_collate([sample]))
    boxes = tested.pred_instances.bboxes.detach().numpy()
    boxes = boxes[(boxes[:, 2:] < (120, 90)).all(axis=1)][:5]  # The others reach the padding.
    found = [next(Detector(model, threshold='all').stream([path]))]
    if steps == PIPELINES[2]:
        export(model, tmp_path / 'model.onnx')
        found += Detector(tmp_path / 'model.onnx', threshold='all').stream([path])
    for each in found:
        assert len(boxes) and np.abs(boxes[:, None] - each.boxes).max(2).min(1).max() < 0.01
        assert (each.boxes[:, 2:] <= (120, 90)).all()


@pytest.mark.parametrize(
    'step',
    [
        dict(type='Resize', scale=(1333, 800), keep_ratio=True),
        dict(type='ResizeShortestEdge', scale=800, max_size=1333, keep_ratio=True),
        dict(type='FixShapeResize', width=1333, height=800),
    ],
    ids=str,
)
def test_image_size_is_the_longer_side_whatever_resizes(step):
    cfg = Config(dict(test_dataloader=dict(dataset=dict(pipeline=[step]))))
    apply_image_size(cfg, 640)
    resized = built(cfg.test_dataloader.dataset.pipeline)(dict(img=picture(0, 200, 100)))
    assert resized['img'].shape[1] == 640
