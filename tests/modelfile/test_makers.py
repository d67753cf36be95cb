"""Files as DeepForest's releases and torchvision's builders save them, against torchvision."""

import json
import sys
from copy import deepcopy
from dataclasses import field, make_dataclass
from types import ModuleType

import huggingface_hub
import pytest
import torch
from helpers.deploy import CLASSES, picture
from helpers.engine import write_coco
from helpers.foreign import assert_as_torchvision, imported, light_network, shrunk
from safetensors.torch import save_file
from torchvision.models.detection._utils import overwrite_eps

import retina_plugin as rp
from retina_plugin.compat.safe_load import load_checkpoint
from retina_plugin.data.labels.loading import load_data
from retina_plugin.errors import UserError
from retina_plugin.modelfile.file import load_model
from retina_plugin.modelfile.finetune import recipe_for
from retina_plugin.modelfile.foreign.importing import open_weights
from retina_plugin.runtime.images.input import Input

LABELS = {CLASSES[2]: 2, CLASSES[0]: 0, CLASSES[1]: 1}
OWN = dict(nms_thresh=0.2, score_thresh=0.04)
SCALE = 'backbone.bn1.weight'

pytestmark = pytest.mark.filterwarnings('ignore:The cap of')


@pytest.fixture(scope='module')
def v1():
    torch.manual_seed(0)
    return light_network(1, 3, 16)


def in_module(network):
    return {f'model.{key}': value for key, value in network.state_dict().items()}


def settings_of(path, network):
    """Whether the norms ran with an epsilon, and the NMS, score and tile."""
    file = load_model(path)
    assert file.classes == list(CLASSES)
    has_epsilon = torch.equal(file.state_dict[SCALE], network.backbone.body.bn1.weight)
    [score] = set(rp.Detector(path).thresholds.values())
    return (
        has_epsilon,
        file.config['model']['test_cfg']['nms']['iou_threshold'],
        score,
        file.input.tile,
    )


def test_an_epsilon_that_the_file_leaves_open_is_asked_for(v1, tmp_path, log):
    overwrite_eps(network := deepcopy(v1), 1e-5)
    with pytest.raises(UserError, match='(?s)--made-with.*torchvision-imagenet'):
        imported(network.state_dict(), tmp_path, classes=CLASSES)
    assert not (tmp_path / 'model.pth').exists()
    open_weights(tmp_path / 'theirs.pth')
    assert 'does not say how its batch norm' in log.text
    how = dict(classes=CLASSES, made_with='torchvision-imagenet')
    assert_as_torchvision(shrunk(imported(network.state_dict(), tmp_path, **how)), network)


@pytest.mark.parametrize('variance', [0.0, 1.0])
def test_nothing_is_asked_if_the_variances_settle_it(v1, variance, tmp_path):
    state = {k: v * 0 + variance if 'running_var' in k else v for k, v in v1.state_dict().items()}
    path = imported(state, tmp_path, classes=CLASSES)
    assert settings_of(path, v1) == (True, 0.5, 0.3, None)


@pytest.mark.parametrize(
    ('name', 'expected'),
    [
        ('NEON.pt', (False, 0.05, 0.1, 400)),
        ('retinanet_resnet50_fpn_coco-eeacb38b.pth', (False, 0.5, 0.3, None)),
    ],
)
def test_the_published_files_are_known(v1, name, expected, tmp_path):
    torch.save(v1.state_dict(), tmp_path / name)
    done = rp.import_weights(tmp_path / name, tmp_path / 'model.pth', classes=CLASSES)
    assert settings_of(done.path, v1) == expected


def of_2_1(start):
    config = dict(OWN, patch_size=600, model=dict(name=start), label_dict=None)
    return dict(hyper_parameters=dict(config=config), label_dict=LABELS)


CHANGED = dict(nms_thresh=0.2, retinanet=dict(score_thresh=0.3))


@pytest.mark.parametrize(
    ('saved', 'expected'),
    [
        (dict(hyper_parameters=dict(num_classes=3, label_dict=LABELS)), (False, 0.05, 0.1, 400)),
        (
            dict(hyper_parameters=dict(label_dict=LABELS, config_args=CHANGED)),
            (False, 0.2, 0.3, 400),
        ),
        (of_2_1('weecology/deepforest-tree'), (True, 0.2, 0.04, 600)),
        (of_2_1(None), (False, 0.2, 0.04, 600)),
    ],
    ids=['1.2', '1.5', '2.1', '2.1 from COCO'],
)
def test_a_checkpoint_gives_its_names_and_settings(v1, saved, expected, tmp_path):
    assert settings_of(imported(dict(saved, state_dict=in_module(v1)), tmp_path), v1) == expected


def test_a_pickled_config_is_read_without_its_classes(v1, tmp_path, monkeypatch):
    omegaconf = pytest.importorskip('omegaconf')
    settings = [
        ('nms_thresh', float, 0.2),
        ('devices', int | str, 'auto'),
        ('augmentations', list[str] | None, field(default_factory=lambda: ['flip'])),
        ('label_dict', dict[str, int], field(default_factory=lambda: LABELS)),
        ('model', dict[str, str], field(default_factory=lambda: dict(name='tree'))),
    ]
    schema = ModuleType('deepforest.conf.schema')
    schema.Config = make_dataclass('Config', settings)
    schema.Config.__module__ = schema.__name__
    config = omegaconf.OmegaConf.structured(schema.Config)
    saved = dict(hyper_parameters=dict(config=config), label_dict=config.label_dict)
    with monkeypatch.context() as patch:
        for name in ('deepforest', 'deepforest.conf', schema.__name__):
            patch.setitem(sys.modules, name, schema)
        torch.save(dict(saved, state_dict=in_module(v1)), tmp_path / 'a.ckpt')
    done = rp.import_weights(tmp_path / 'a.ckpt', tmp_path / 'model.pth')
    assert settings_of(done.path, v1) == (True, 0.2, 0.1, 400)

    torch.save(dict(config=omegaconf.OmegaConf.create(OWN), call=print), tmp_path / 'b.ckpt')
    with pytest.raises(UserError, match='not plain data'):
        load_checkpoint(tmp_path / 'b.ckpt')


@pytest.mark.parametrize('source', ['hf://weecology/birds', 'model.safetensors'])
@pytest.mark.parametrize('release', [1, 2])
def test_the_hubs_settings_lie_beside_the_weights(v1, source, release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, 'hf_hub_download', lambda _, name: name)
    save_file(in_module(v1) if release == 1 else v1.state_dict(), 'model.safetensors')
    given = dict(config_args=None) if release == 1 else OWN
    (tmp_path / 'config.json').write_text(json.dumps(dict(given, label_dict=LABELS)))
    expected = (False, 0.05, 0.1, 400) if release == 1 else (True, 0.2, 0.04, 400)
    assert settings_of(rp.import_weights(source, 'model.pth').path, v1) == expected


def test_it_counts_what_deepforests_network_counts(tmp_path):
    network = light_network(1, 1, 16)
    network.nms_thresh, network.score_thresh = 0.05, 0.1
    network.head.classification_head.cls_logits.bias.data += 2
    path = shrunk(imported(network.state_dict(), tmp_path, classes=['a'], made_with='deepforest-1'))
    assert_as_torchvision(path, network, [(120, 90), (251, 400)], threshold=None)
    assert len(list(rp.Detector(path).network_inputs(picture(0, 700, 400)))) == 2
    assert recipe_for(path, Input())[1].tile == 400


def test_scoring_resizes_each_tile_as_predicting_does(v1, tmp_path):
    data = write_coco(tmp_path / 'data', dict(train=1, val=1), CLASSES)
    path = shrunk(imported(v1.state_dict(), tmp_path, classes=CLASSES, made_with='deepforest-1'))
    sizes = []

    def note(module, given):
        if type(module).__name__ == 'FPN':
            sizes.append(given[0][0].shape)

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        rp.evaluate(path, data=data, split='val', work_dir=tmp_path / 'test')
        rp.Detector(path)(load_data(data).splits['val'].images.path[0])
    assert len(sizes) > 1 and len(set(sizes)) == 1
