"""MMDetection's other families, narrowed, through the commands."""

import json
import re
from urllib.error import URLError

import numpy as np
import pytest
import torch
from helpers.engine import CLASSES, write_coco
from mmdet.apis import inference_detector, init_detector
from mmdet.models import SSDHead
from mmdet.registry import MODELS
from mmengine import Config, ConfigDict, load

import retina_plugin as rp
from retina_plugin.commands.records.train import Train
from retina_plugin.commands.train import build_config
from retina_plugin.compat import ssd_head
from retina_plugin.config.catalog import load_config
from retina_plugin.config.lookup import dicts_in, set_class_count
from retina_plugin.config.resizing import apply_image_size
from retina_plugin.modelfile import stored_config
from retina_plugin.modelfile.file import ModelFile, portable_config, save_model

FASTER = 'faster_rcnn/faster-rcnn_r50_fpn_1x_coco'
DETR = 'detr/detr_r50_8xb2-150e_coco'
MASK = 'mask_rcnn/mask-rcnn_r50_fpn_1x_coco'
YOLOX = 'yolox/yolox_tiny_8xb8-300e_coco'
RTMDET = 'rtmdet/rtmdet_tiny_8xb32-300e_coco'
FAMILIES = [
    FASTER,
    'cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco',
    DETR,
    'vfnet/vfnet_r50_fpn_1x_coco',  # No anchors, and deformable convolutions.
    'centernet/centernet_r18_8xb16-crop512-140e_coco',  # It pads on all sides.
    YOLOX,  # It pads to a square, and has no cap.
    MASK,
]
QUICK = dict(epochs=1, batch_size=2, seed=0)


def eighth(value):
    return [eighth(each) for each in value] if isinstance(value, list | tuple) else value // 8


def narrowed(name, data):
    """With an eighth of the channels, few RoIs, small images and random weights."""
    cfg = load_config(f'mmdet::{name}')
    for part in dicts_in(cfg.model):
        for key, value in part.items():
            if re.search('channels$|_dims$|num_feats|filters', key):
                part[key] = eighth(value)
            elif key in ('num', 'num_queries', 'max_per_img', 'topk') and value > 20:
                part[key] = 20
            elif key in ('num_layers', 'stacked_convs'):
                part[key] = 1
            elif key in ('init_cfg', 'score_thr', 'widen_factor'):
                part[key] = dict(score_thr=0.0, widen_factor=0.0625).get(key)
    if name == YOLOX:
        cfg.model.neck.update(in_channels=[16, 32, 64], out_channels=16)
        cfg.model.bbox_head.update(in_channels=16, feat_channels=16)
        for part in (cfg.model.backbone, cfg.model.neck, cfg.model.bbox_head):
            part.norm_cfg = dict(type='GN', num_groups=1)  # Untrained batch norm overflows.
    else:
        cfg.model.backbone.update(base_channels=8, frozen_stages=-1, norm_eval=False)
    if name.startswith('vfnet'):
        cfg.model.bbox_head.norm_cfg = dict(type='GN', num_groups=4)
    if name.startswith('centernet'):
        cfg.train_dataloader.dataset.times = 1
        for step in dicts_in(cfg.train_dataloader):
            step.update({key: (96, 96) for key in ('crop_size', 'scale') if key in step})
    else:
        apply_image_size(cfg, 128)
    cfg.default_hooks.update(checkpoint=None, curves=None)
    for stage in ('train', 'val', 'test'):
        cfg[f'{stage}_dataloader'].update(num_workers=0, persistent_workers=False)
    if name == MASK:
        read_by_stock(cfg, data)
    return cfg


def read_by_stock(cfg, data):
    set_class_count(cfg.model, len(CLASSES))
    for split in ('train', 'val', 'test'):
        path = str(data / f'annotations/instances_{split}.json')
        cfg[f'{split}_dataloader'].dataset.update(
            data_root=str(data),
            ann_file=path,
            data_prefix=dict(img=split),
            metainfo=dict(classes=CLASSES),
        )
        if split != 'train':
            cfg[f'{split}_evaluator'].ann_file = path


@pytest.fixture(scope='module')
def data(tmp_path_factory):
    folder = write_coco(tmp_path_factory.mktemp('zoo'), dict(train=4, val=4, test=1))
    for path in folder.glob('annotations/*.json'):
        content = json.loads(path.read_text())
        for each in content['annotations']:
            x, y, side, _ = each['bbox']
            each['segmentation'] = [[x, y, x + side, y, x + side, y + side, x, y + side]]
        path.write_text(json.dumps(content))
    return folder


@pytest.fixture(scope='module')
def trained(data, tmp_path_factory):
    """A function from a family to its run, which trains it once."""
    runs = {}

    def trained(name):
        if name not in runs:
            folder = tmp_path_factory.mktemp('run')
            narrowed(name, data).dump(folder / 'narrow.py')
            given = {} if name == MASK else dict(data=data)
            runs[name] = rp.train(folder / 'narrow.py', work_dir=folder / 'run', **given, **QUICK)
        return runs[name]

    return trained


def assert_same(found, expected):
    """In any order, as an untrained model's scores tie."""
    rows = np.c_[found.boxes, found.scores * 100, found.labels]
    boxes, scores, labels = (np.asarray(expected[key]) for key in ('bboxes', 'scores', 'labels'))
    wanted = np.c_[boxes, scores * 100, labels]
    assert len(rows) == len(wanted) > 0
    assert np.abs(rows[:, None] - wanted).max(axis=2).min(axis=0).max() < 0.01


@pytest.mark.parametrize('name', FAMILIES)
def test_train_test_and_predict_agree_on_the_model_file(name, trained, data, tmp_path):
    run = trained(name)
    scored = rp.evaluate(
        run.model, data=data, split='val', work_dir=tmp_path, out=tmp_path / 'found.pkl'
    )
    ap = pytest.approx(run.metrics['coco/bbox_mAP_50'], abs=0.001)  # Stock's metric rounds.
    assert scored.metrics['coco/bbox_mAP_50'] == ap
    detector, dumped = rp.Detector(run.model, threshold='all'), load(tmp_path / 'found.pkl')
    assert detector.classes == list(CLASSES)
    for found, each in zip(detector([each['img_path'] for each in dumped]), dumped, strict=True):
        assert_same(found, each['pred_instances'])
    with pytest.raises(rp.UserError, match='export serves RetinaNet heads, not [A-Z]'):
        rp.export(run.model, tmp_path / 'model.onnx')


def test_a_two_stage_model_follows_the_options_as_stock_would(trained, data):
    run, image = trained(FASTER), str(data / 'val/val0.png')
    options = {'model.test_cfg.rcnn.nms.iou_threshold': 0.9, 'model.test_cfg.rcnn.max_per_img': 33}
    config = Config.fromfile(run.work_dir / 'narrow.py')
    stock = init_detector(config, str(run.model), 'random', 'cpu', options)
    found = rp.Detector(run.model, threshold='all', nms_iou=0.9, max_detections=33)(image)
    assert len(found) == 33
    assert_same(found, inference_detector(stock, image).pred_instances)


def test_a_model_with_no_nms_is_given_one_only_if_asked(trained, data):
    model, image = trained(DETR).model, data / 'val/val0.png'
    every, fewer = (rp.Detector(model, threshold='all', nms_iou=iou)(image) for iou in (None, 0.1))
    assert len(fewer) < len(every) == 20
    for option in (dict(soft_nms=True), dict(class_agnostic=True), dict(max_detections=21)):
        with pytest.raises(rp.UserError, match='has no NMS'):
            rp.Detector(model, **option)


@pytest.mark.parametrize('name', [FASTER, DETR])
def test_tiles_give_test_and_predict_the_same_boxes(name, trained, data, tmp_path):
    model, out = trained(name).model, tmp_path / 'found.pkl'
    rp.evaluate(model, data=data, tile=64, work_dir=tmp_path, out=out)
    found = rp.Detector(model, threshold='all', tile=64)(data / 'test/test0.png')
    assert_same(found, load(out)[0]['pred_instances'])


def test_classes_in_another_order_are_not_scored_as_each_other(trained, tmp_path):
    run = trained(MASK)
    named = []
    for classes in (CLASSES, CLASSES[::-1]):
        out = tmp_path / classes[0] / 'found.pkl'
        options = {'test_dataloader.dataset.metainfo.classes': classes}
        config = run.work_dir / 'narrow.py'
        rp.evaluate(run.model, config=config, cfg_options=options, work_dir=out.parent, out=out)
        found = load(out)[0]['pred_instances']
        scores = found['scores'].tolist()
        named.append(sorted(zip((classes[label] for label in found['labels']), scores)))
    assert [name for name, _ in named[0]] == [name for name, _ in named[1]]
    assert [score for _, score in named[0]] == pytest.approx([score for _, score in named[1]])


def test_masks_need_data_that_has_them(data, tmp_path):
    narrowed(MASK, data).dump(tmp_path / 'mask.py')
    with pytest.raises(rp.UserError, match='loads masks .* read only boxes'):
        rp.train(tmp_path / 'mask.py', data=data, work_dir=tmp_path / 'run')


def test_weights_that_cannot_be_fetched_are_named(data, tmp_path, monkeypatch):
    def offline(*args, **keywords):
        raise URLError('no network')

    monkeypatch.setattr(torch.hub, 'download_url_to_file', offline)
    monkeypatch.setenv('TORCH_HOME', str(tmp_path))
    cfg = narrowed(FASTER, data)
    cfg.model.backbone.init_cfg = dict(type='Pretrained', checkpoint='torchvision://resnet50')
    cfg.dump(tmp_path / 'faster.py')
    with pytest.raises(rp.UserError) as refusal:
        rp.train(tmp_path / 'faster.py', data=data, work_dir=tmp_path / 'run')
    message = str(refusal.value)
    assert 'https://download.pytorch.org/models/resnet50-0676ba61.pth' in message
    assert str(tmp_path / 'hub/checkpoints/resnet50-0676ba61.pth') in message
    assert 'init_cfg=None' in message


def configured(name, **options):
    return build_config(Train(config=f'mmdet::{name}', **options))


def test_data_sets_the_classes_of_every_head_that_has_the_datas(data):
    head = configured('htc/htc_r50_fpn_1x_coco', data=data).model.roi_head
    assert [each.num_classes for each in head.bbox_head + head.mask_head] == [3] * 6
    assert head.semantic_head.num_classes == 183


@pytest.mark.parametrize(
    'name', ['rpn/rpn_r50_fpn_1x_coco', 'crowddet/crowddet-rcnn_r50_fpn_8xb2-30e_crowdhuman']
)
def test_a_detector_of_one_class_refuses_several(name, data):
    with pytest.raises(rp.UserError, match='finds one class, and the data has 3'):
        configured(name, data=data)


def test_epochs_and_image_size_reach_the_last_stage_and_the_batches(data):
    yolox = configured(YOLOX, data=data, epochs=40, image_size=208)  # From 300 and 416.
    assert yolox.custom_hooks[0].num_last_epochs == 2
    assert yolox.model.data_preprocessor.batch_augments[0].random_size_range == (160, 320)
    assert yolox.train_dataloader.dataset.pipeline[1].border == (-160, -160)
    rtmdet = configured(RTMDET, data=data, epochs=30, bands='3,2,1')
    hook = rtmdet.custom_hooks[1]
    assert (hook.switch_epoch, rtmdet.train_cfg.dynamic_intervals) == (28, [(28, 1)])
    assert hook.switch_pipeline[0]['bands'] == (3, 2, 1)
    with pytest.raises(rp.UserError, match="--tile can't follow PipelineSwitchHook"):
        configured(RTMDET, data=data, tile=64)


def test_a_distilled_model_is_stored_without_its_teacher(data):
    cfg = configured('ld/ld_r18-gflv1-r101_fpn_1x_coco', data=data)
    assert Config.fromfile(cfg.model.teacher_config).model.backbone.depth == 101
    config = portable_config(cfg)
    stored_config.check(config, 'model.pth')
    assert config['model']['bbox_head']['type'] == 'LDHead'


def test_ssd_can_predict():
    anchors = dict(type='AnchorGenerator', scales=[1], ratios=[1], strides=[8])
    head = SSDHead(
        2, [4], anchor_generator=anchors, test_cfg=ConfigDict(nms=None, nms_pre=9, max_per_img=9)
    )
    ssd_head.install()
    logits, deltas = torch.tensor([3.0, 1, 1]).log().view(1, 3, 1, 1), torch.zeros(1, 4, 1, 1)
    (found,) = head.predict_by_feat([logits], [deltas], batch_img_metas=[dict(img_shape=(8, 8))])
    assert found.scores.tolist() == pytest.approx([0.6, 0.2])


def test_export_names_an_op_that_onnx_lacks(tiny_config, tmp_path):
    cfg = load_config(tiny_config)
    cfg.model.neck.conv_cfg, cfg.model.neck.norm_cfg = dict(type='DCNv2'), dict(type='BN')
    classes = [str(label) for label in range(cfg.model.bbox_head.num_classes)]
    file = ModelFile(MODELS.build(cfg.model).state_dict(), classes, portable_config(cfg))
    save_model(tmp_path / 'model.pth', file)
    with pytest.raises(rp.UserError, match="can't write mmcv's ModulatedDeformConv2dPack"):
        rp.export(tmp_path / 'model.pth', tmp_path / 'model.onnx')
