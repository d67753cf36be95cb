import math
import sys

import pytest
import torch
from helpers.engine import CLASSES, Mishap, read, write_coco
from mmdet.apis import init_detector

from retina_plugin.data.labels.classes import match_names
from retina_plugin.errors import UserError
from retina_plugin.modelfile.file import load_model
from retina_plugin.modelfile.weights import fit_weights

LAYER = 'bbox_head.retina_cls'


@pytest.fixture
def content(unbroken):
    return read(unbroken[0] / 'model.pth')


@pytest.fixture
def canary(tmp_path, monkeypatch):
    """An importable package, which must not get imported."""
    (tmp_path / 'canary').mkdir()
    (tmp_path / 'canary/__init__.py').write_text('def Part(**kwargs): pass')
    monkeypatch.syspath_prepend(tmp_path)
    yield
    assert sys.modules.pop('canary', None) is None


def saved(content, folder):
    torch.save(content, folder / 'edited.pth')
    return folder / 'edited.pth'


def test_it_holds_the_averaged_weights_with_classes_and_thresholds(unbroken):
    file = load_model(unbroken[0] / 'model.pth')
    model = file.build()
    assert file.classes == list(CLASSES) and not model.training
    found = [name for name in CLASSES if file.metrics[f'coco/bbox_AP/{name}'] > 0]
    assert found
    assert file.thresholds == {name: file.metrics[f'coco/threshold/{name}'] for name in found}
    last = read(unbroken[0] / 'epoch_3.pth')
    torch.testing.assert_close(dict(model.state_dict()), dict(last['state_dict']), rtol=0, atol=0)
    trained = last['ema_state_dict'][f'module.{LAYER}.bias']
    assert not torch.equal(file.state_dict[f'{LAYER}.bias'], trained)


def test_mmdetection_opens_it_with_the_dumped_config(unbroken):
    model = init_detector(unbroken[0] / 'ours.py', str(unbroken[0] / 'model.pth'), 'none', 'cpu')
    assert tuple(model.dataset_meta['classes']) == CLASSES


def test_a_stock_checkpoint_needs_its_config(project, content, tmp_path):
    path = saved(dict(state_dict=content['state_dict'], meta=dict(CLASSES=CLASSES)), tmp_path)
    with pytest.raises(UserError, match='--config'):
        load_model(path)
    file = load_model(path, project.stock_config)
    assert file.classes == list(CLASSES)
    torch.testing.assert_close(dict(file.build().state_dict()), content['state_dict'])


def test_a_newer_format_is_refused(content, tmp_path):
    with pytest.raises(UserError, match='format 5.*Upgrade'):
        load_model(saved({**content, 'format_version': 5}, tmp_path))


@pytest.mark.parametrize(
    ('place', 'value'),
    [
        ('model.type', 'canary.Part'),
        ('model.neck.type', 'canary'),
        ('model.type', 'KnowledgeDistillationSingleStageDetector'),
        ('model.teacher_config', 'canary/__init__.py'),
        ('model.test_cfg.nms.type', '__import__("canary")'),
        ('model.test_cfg.nms.type', 'ResNet'),
        ('test_pipeline', [dict(type='canary.Part')]),
        ('test_pipeline', [dict(type='RandomResize', scale=(9, 9), resize_type='canary')]),
    ],
)
def test_a_config_that_reaches_outside_is_refused(content, tmp_path, canary, place, value):
    *parents, key = place.split('.')
    node = content['config']
    for parent in parents:
        node = node[parent]
    node[key] = value
    with pytest.raises(UserError, match='edited.pth'):
        load_model(saved(content, tmp_path))


def test_scopes_and_starting_weights_are_dropped(content, tmp_path, canary):
    model = content['config']['model']
    model['_scope_'] = 'canary'
    model['backbone']['init_cfg'] = dict(type='Pretrained', checkpoint=str(tmp_path / 'absent'))
    assert load_model(saved(content, tmp_path)).build().backbone.init_cfg[0]['type'] == 'Kaiming'


def test_load_from_keeps_rows_by_name_and_gives_new_ones_the_prior(
    project, unbroken, content, tmp_path, capsys
):
    data = write_coco(tmp_path / 'data', classes=('OWL', 'bat', 'cat', 'eel'))
    options = (f'load_from={unbroken[0] / "model.pth"}', 'optim_wrapper.optimizer.lr=0.0')
    # The backbone's own starting weights aren't needed, so it can't matter that they are absent.
    init = ('model.backbone.init_cfg._delete_=True', 'model.backbone.init_cfg.type=Pretrained')
    init += (f'model.backbone.init_cfg.checkpoint={tmp_path / "absent.pth"}',)
    assert project.train(tmp_path, '--resume', '--epochs', 1, *options, *init, data=data) == 0
    log = capsys.readouterr().out
    assert 'trained rows (2): OWL, cat.' in log and 'prior (2): bat, eel.' in log
    old, new = content['state_dict'], read(tmp_path / 'model.pth')['state_dict']
    assert all(torch.equal(new[key], old[key]) for key in old if not key.startswith(LAYER))

    features = torch.randn(1, 8, 3, 3)

    def logits(state):  # (anchors, classes, height, width)
        weight, bias = state[f'{LAYER}.weight'], state[f'{LAYER}.bias']
        return torch.conv2d(features, weight, bias).view(9, -1, 1, 1)

    torch.testing.assert_close(logits(new)[:, [0, 2]], logits(old)[:, [2, 0]])
    assert logits(new)[:, [1, 3]].flatten().tolist() == pytest.approx([-math.log(99)] * 18)
    assert Mishap.seen[0][0] == 1


def test_weights_with_no_class_names_fit_by_count(unbroken):
    file = load_model(unbroken[0] / 'model.pth')
    assert not fit_weights(file.build(), file.state_dict, [], CLASSES).new_classes
    fewer = {k: v[:18] if k.startswith(LAYER) else v for k, v in file.state_dict.items()}
    assert fit_weights(file.build(), fewer, [], CLASSES).new_classes == list(CLASSES)


def test_an_underscore_for_a_space_keeps_the_trained_rows(unbroken):
    file = load_model(unbroken[0] / 'model.pth')
    old, new = ['car', 'bus', 'traffic_light'], ['traffic light', 'bus', 'car']
    bias = fit_weights(file.build(), file.state_dict, old, new).state[f'{LAYER}.bias']
    assert torch.equal(bias[0::3], file.state_dict[f'{LAYER}.bias'][2::3])


def test_names_that_differ_only_in_case_stay_apart():
    assert match_names(['A', 'a', 'B'], ['a', 'b']).tolist() == [-1, 0, 1]
