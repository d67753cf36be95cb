"""Importing others' RetinaNets, checked against torchvision and MMDetection themselves."""

import re
import shutil
from argparse import Namespace
from pathlib import Path
from urllib.error import URLError

import mmdet
import numpy as np
import pytest
import torch
from helpers.deploy import CLASSES, assert_same, lively_weights, picture, stock_config
from helpers.engine import read, write_coco
from helpers.foreign import SMALL, assert_as_torchvision, imported, light_network, liven, shrunk
from mmdet.apis import inference_detector, init_detector
from mmdet.datasets import CocoDataset
from safetensors.torch import save_file
from torchvision.models import detection

import retina_plugin as rp
from retina_plugin.commands.cli import main
from retina_plugin.commands.records.train import Train
from retina_plugin.commands.train import build_config
from retina_plugin.errors import UserError
from retina_plugin.modelfile import stored_config
from retina_plugin.modelfile.file import ModelFile, load_model, save_model
from retina_plugin.modelfile.finetune import recipe_for
from retina_plugin.modelfile.foreign import public
from retina_plugin.modelfile.foreign.importing import open_weights
from retina_plugin.runtime.images.input import Input
from retina_plugin.toolkit.predict.detections import Detections

LAYER = 'head.classification_head.cls_logits'
COCO = list(CocoDataset.METAINFO['classes'])
FROM_COCO = dict(made_with='torchvision-coco')
UNUSED_IDS = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)

pytestmark = pytest.mark.filterwarnings('ignore:The cap of', 'ignore:checkpoint is None')


@pytest.fixture(scope='module')
def v1():
    torch.manual_seed(0)
    return light_network(1, 3, 16)


@pytest.fixture(scope='module')
def coco_file(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp('coco') / 'v2.pth'
    torch.save(light_network(2, 91, 256).state_dict(), path)
    return path


@pytest.mark.parametrize(
    'build', [detection.retinanet_resnet50_fpn, detection.retinanet_resnet50_fpn_v2]
)
def test_it_finds_what_torchvision_finds(build, tmp_path):
    network = liven(build(weights=None, weights_backbone=None, num_classes=3, **SMALL))
    path = imported(network.state_dict(), tmp_path, classes=CLASSES)
    assert_as_torchvision(shrunk(path), network, [(120, 90)])


def test_frozen_norms_with_no_epsilon_agree_also_once_exported(v1, tmp_path):
    path = shrunk(imported(v1.state_dict(), tmp_path, classes=CLASSES, **FROM_COCO))
    assert_as_torchvision(path, v1)
    rp.export(path, tmp_path / 'model.onnx')
    assert_as_torchvision(tmp_path / 'model.onnx', v1)


def old_names(state):
    """As before torchvision 0.13, whose own loader still takes these."""

    def old(key):
        key = re.sub(r'(_blocks\.\d)\.0\.', r'\1.', key)
        return re.sub(r'head\.conv\.(\d)\.0\.', lambda m: f'head.conv.{2 * int(m[1])}.', key)

    return {old(key): value for key, value in state.items()}


def test_every_way_of_saving_gives_the_same_weights(v1, tmp_path):
    state = v1.state_dict()
    expected = read(imported(state, tmp_path, classes=CLASSES, **FROM_COCO))['state_dict']
    v1.load_state_dict(old_names(state))
    lightning = {f'model.{key}': value for key, value in old_names(state).items()}
    labels = {CLASSES[2]: 2, 'cat': 0, 'dog': 1}
    torch.save(dict(state_dict=lightning, label_dict=labels, epoch=3), tmp_path / 'forest.ckpt')
    torch.save(dict(model=state, args=Namespace(lr=0.1), epoch=3), tmp_path / 'script.pth')
    save_file(lightning, tmp_path / 'hub.safetensors')
    for name in ('forest.ckpt', 'script.pth', 'hub.safetensors'):
        names = None if name == 'forest.ckpt' else CLASSES
        done = rp.import_weights(
            tmp_path / name, tmp_path / 'model.pth', classes=names, **FROM_COCO
        )
        assert done.classes == CLASSES
        torch.testing.assert_close(read(done.path)['state_dict'], expected, rtol=0, atol=0)


def test_91_outputs_become_cocos_80_classes(coco_file, tmp_path, capsys):
    assert main(['import', str(coco_file), '--out', str(tmp_path / 'model.pth')]) == 0
    assert 'Classes (80): person, bicycle' in capsys.readouterr().out
    file = load_model(tmp_path / 'model.pth')
    assert file.classes == COCO
    ids = [at for at in range(91) if at not in UNUSED_IDS]
    theirs = read(coco_file)[f'{LAYER}.bias'].view(9, 91)
    assert torch.equal(file.state_dict['bbox_head.retina_cls.bias'].view(9, 80), theirs[:, ids])


def test_names_come_from_a_text_file_and_must_fit(v1, tmp_path):
    (names := tmp_path / 'names.txt').write_bytes(
        '\ufeffN/A\r\n sea  star\r\nkōura\r\n\r\n'.encode()
    )
    path = imported(v1.state_dict(), tmp_path, classes=names, **FROM_COCO)
    assert load_model(path).classes == ['sea star', 'kōura']
    for classes, message in [
        (None, 'a line for each of its 3 outputs'),
        (['a', 'b'], 'has 3 outputs, and --classes has 2'),
        (['a', 'b', 'a'], "'a' is among the classes twice"),
    ]:
        with pytest.raises(UserError, match=message):
            rp.import_weights(tmp_path / 'theirs.pth', path, classes=classes)
    assert load_model(path).classes == ['sea star', 'kōura']


def test_it_replaces_no_input_and_no_other_model(tmp_path):
    torch.save({'fc.bias': torch.ones(2)}, source := tmp_path / 'theirs.pth')
    (tmp_path / 'trained.pth').write_text('mine')
    for out, message in [
        (source, 'is an input'),
        (tmp_path / 'trained.pth', 'in the way'),
        (tmp_path / 'new.pth', 'is not a RetinaNet'),
    ]:
        with pytest.raises(UserError, match=message):
            rp.import_weights(source, out)
    assert {path.name for path in tmp_path.iterdir()} == {'theirs.pth', 'trained.pth'}


CAFFE = {
    'model.backbone': dict(depth=50, style='caffe'),
    'model.neck.in_channels': [16, 32, 64, 128],
    'model.data_preprocessor': dict(mean=[103.53, 116.28, 123.675], std=[1] * 3, bgr_to_rgb=False),
}
PIPELINE_OF_VERSION_2 = """
img_norm_cfg = dict(mean=[103.53, 116.28, 123.675], std=[1.0, 1.0, 1.0], to_rgb=False)
test_pipeline = [dict(type='MultiScaleFlipAug', img_scale=(96, 64),
                      transforms=[dict(type='Normalize', **img_norm_cfg)])]
"""


@pytest.mark.parametrize('version', ['3', '2', 'unreadable'])
def test_an_mmdetection_checkpoint_agrees_and_its_config_is_not_run(version, tmp_path):
    zoo_anchors = {'model.bbox_head.anchor_generator.octave_base_scale': 4}
    zoo_anchors['model.test_cfg.nms_pre'] = 1000
    cfg = stock_config(CAFFE | (zoo_anchors if version == 'unreadable' else {}))
    trap = f'open({str(tmp_path / "ran")!r}, "w")'
    model = {key: value for key, value in cfg.to_dict()['model'].items() if 'data' not in key}
    meta = {
        '3': dict(cfg=f'{trap}\n{cfg.pretty_text}', dataset_meta=dict(classes=CLASSES)),
        '2': dict(config=f'/configs/base.py\nmodel = {model}\n{trap}{PIPELINE_OF_VERSION_2}'),
        'unreadable': dict(config=f"model = dict(style='caffe', a={trap}){PIPELINE_OF_VERSION_2}"),
    }[version]
    weights = lively_weights(cfg.model)
    path = imported(dict(state_dict=weights, meta=dict(CLASSES=CLASSES, **meta)), tmp_path)
    assert not (tmp_path / 'ran').exists()
    stock, image = init_detector(cfg, None, 'random', 'cpu'), picture(0)
    stock.load_state_dict(weights)
    found = inference_detector(stock, np.ascontiguousarray(image[..., ::-1])).pred_instances.numpy()
    expected = Detections(found.bboxes, found.scores, found.labels)
    detector = rp.Detector(path, threshold='all', max_detections=100, device='cpu')
    assert_same(detector(image), expected)


def test_a_regnet_is_no_path_but_a_file_name_is():
    stored_config.check(dict(model=dict(type='RegNet', arch='regnetx_3.2gf')), 'a.pth')
    for text in ('teacher.pth', '../3.2', 'os.system', '-rf'):
        with pytest.raises(UserError, match='Paths, addresses and code are refused'):
            stored_config.check(dict(model=dict(type='RegNet', arch=text)), 'a.pth')


def test_a_short_name_goes_through_torchs_cache(coco_file, tmp_path, monkeypatch):
    def offline(*_):
        raise URLError('no route')

    monkeypatch.setenv('TORCH_HOME', str(tmp_path))
    monkeypatch.setattr(torch.hub, 'download_url_to_file', offline)
    with pytest.raises(UserError) as error:
        open_weights('torchvision-v2')
    _, url, _, place = map(str.strip, str(error.value).splitlines())
    assert url == detection.RetinaNet_ResNet50_FPN_V2_Weights.DEFAULT.url
    assert place == str(tmp_path / 'hub/checkpoints/retinanet_resnet50_fpn_v2_coco-5905b1c5.pth')
    shutil.copy(coco_file, place)
    assert open_weights('torchvision-v2')['meta']['CLASSES'] == COCO
    with pytest.raises(UserError, match='torchvision-v2'):
        open_weights('torchvision_v2')


def test_the_zoos_addresses_are_those_that_mmdetection_lists():
    listed = (Path(mmdet.__file__).parent / '.mim/configs/retinanet/metafile.yml').read_text()
    zoo = [url for name, url in public.URLS.items() if name.startswith('mmdet')]
    assert zoo and set(zoo) <= set(listed.split())


@pytest.mark.parametrize('import_first', [False, True])
def test_with_no_config_it_trains_the_files_network(coco_file, import_first, tmp_path):
    source = coco_file
    if import_first:
        source = rp.import_weights(coco_file, tmp_path / 'imported.pth').path
    data = write_coco(tmp_path / 'data', dict(train=4, val=1), ('Dog', 'yeti', 'traffic_light'))
    run = rp.train(data=data, work_dir=tmp_path / 'run', load_from=source, epochs=1, image_size=64)
    before, after = read(coco_file), load_model(run.model).state_dict
    old, new = before[f'{LAYER}.weight'], after['bbox_head.retina_cls.weight']
    old, new = old.unflatten(0, (9, 91)), new.unflatten(0, (9, 3))
    # One AdamW step moves a weight by at most the learning rate.
    torch.testing.assert_close(new[:, [0, 2]], old[:, [18, 10]], rtol=0, atol=2e-4)
    assert new[:, 1].abs().max() < 2e-4
    key = 'layer4.0.conv1.weight'
    moved = after[f'backbone.{key}'] - before[f'backbone.body.{key}']
    assert 0 < moved.square().mean().sqrt() < 1e-4  # Muon bounds a layer's mean step instead.


def test_a_config_of_another_network_is_refused(coco_file, tiny_config, tmp_path):
    data = write_coco(tmp_path / 'data')
    with pytest.raises(UserError, match='another network.*Leave out the config'):
        rp.train(tiny_config, data=data, work_dir=tmp_path / 'run', load_from=coco_file)


def test_a_model_trained_here_keeps_its_network_and_image_size(tmp_path):
    cfg = stock_config()
    meta = dict(cfg=cfg.pretty_text, CLASSES=CLASSES)
    file = load_model(imported(dict(state_dict=lively_weights(cfg.model), meta=meta), tmp_path))
    file.metrics = dict(epoch=3)
    save_model(tmp_path / 'trained.pth', file)
    recipe, kept = recipe_for(tmp_path / 'trained.pth', Input())
    assert recipe.model.to_dict() == file.config['model']
    cfg = build_config(Train(image_size=kept.size), recipe)
    assert cfg.test_dataloader.dataset.pipeline[1].scale == (96, 96)


DINOV2_S = dict(type='TimmBackbone', name='vit_small_patch14_dinov2', window=320)


@pytest.mark.parametrize(
    ('backbone', 'window', 'rates'),
    [
        (dict(type='FoldedResNet', depth=18), 320, {}),
        (dict(type='FoldedResNet', depth=50), 320, {'backbone': 0.1}),
        (dict(type='TimmBackbone', window=320), 320, {'backbone.net': 0.08}),
        (dict(type='TimmBackbone'), 320, {'backbone.net': 0.05}),
        (dict(type='TimmBackbone', window=256, reach=512), 320, {'backbone.net': 0.05}),
        (dict(DINOV2_S, trained_blocks=8), 320, {'backbone.net': 0.08}),
        (dict(DINOV2_S, trained_blocks=4, reach=640), 256, {'backbone.net': 0.1}),
        (dict(type='TimmBackbone', name='efficientnet_lite0'), 320, {'backbone': 0.7}),
    ],
)
def test_a_narrow_model_is_fine_tuned_by_the_recipe_that_made_it(backbone, window, rates, tmp_path):
    model = dict(type='RetinaNet', backbone=backbone, bbox_head=dict(feat_channels=96))
    save_model(
        tmp_path / 'a.pth',
        ModelFile(dict(a=torch.ones(1)), ['a'], dict(model=model, test_pipeline=[])),
    )
    recipe, _ = recipe_for(tmp_path / 'a.pth', Input())
    keys = recipe.optim_wrapper.paramwise_cfg.custom_keys
    assert {k: keys[k].lr_mult for k in ('backbone', 'backbone.net') if k in keys} == rates
    assert recipe.train_dataloader.dataset.pipeline[2].crop_size == window
