import json
import pickle
import subprocess
import sys
from pathlib import Path

import mmcv
import pytest
from helpers.datasets import PIPELINE, write_coco

from retina_plugin.compat import thin_images
from retina_plugin.data.samples.dataset import RetinaDataset

SCRIPT = """
import json, pickle, sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

sys.modules['mmcv._ext'] = MagicMock(__spec__=ModuleSpec('mmcv._ext', None))  # As if compiled.
import mmcv, mmdet.apis, mmdet.datasets, mmdet.engine, mmdet.evaluation, mmdet.models

def attributes():
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition('.')[0] in ('mmcv', 'mmdet', 'mmengine') and name != 'mmcv._ext':
            for key, value in vars(module).items():
                if not (key.startswith('__') or isinstance(value, type(sys))):
                    found[name, key] = value
                if isinstance(value, type) and value.__module__ == name:
                    found |= {(name, key, inner): one for inner, one in vars(value).items()}
    return found

before, modules = attributes(), set(sys.modules)
import retina_plugin
changed = [
    '.'.join(name)
    for name, value in attributes().items()
    if name[0] in modules and before.get(name, name) is not value and name[-1] != '__annotations__'
]
pickle.dumps(mmcv.imresize)

dataset = pickle.load(sys.stdin.buffer)  # As a data loader's spawned worker gets it.
sample = dataset[0]
scores = sample['data_samples'].gt_instances.scores.tolist()
print(json.dumps(dict(changed=changed, scores=scores, shape=list(sample['inputs'].shape))))
"""


@pytest.fixture(scope='module')
def fresh(tmp_path_factory):
    """What a new interpreter sees on importing the package, and then on loading a sample."""

    def edit(content, split):
        content['annotations'][0]['score'] = 0.25

    scene, folder = {'a': [('cat', 0, 0, 900, 4)]}, tmp_path_factory.mktemp('strip')
    root = write_coco(folder, {'train': scene}, size=(2000, 4), edit=edit)
    resize = dict(type='mmdet.Resize', scale=(40, 40), keep_ratio=True)
    steps = [PIPELINE[0], dict(type='mmdet.LoadAnnotations'), resize]
    steps.append(dict(type='mmdet.PackDetInputs'))
    data = root / 'annotations/instances_train2017.json'
    dataset = pickle.dumps(RetinaDataset(data, 'all', pipeline=steps))
    line, checkout = [sys.executable, '-c', SCRIPT], Path(__file__).parents[2]
    done = subprocess.run(line, input=dataset, cwd=checkout, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def test_importing_replaces_only_what_finds_a_configs_base(fresh):
    assert sorted(fresh['changed']) == [
        'mmengine.config.config.Config._get_cfg_path',
        'mmengine.config.config.Config._parse_lazy_import',
        'mmengine.config.config.get_installed_path',
        'mmengine.runner.checkpoint.CheckpointLoader._schemes',  # `register_scheme` copies it.
    ]


def test_a_spawned_worker_gets_the_patches_that_its_dataset_needs(fresh):
    assert (fresh['scores'], fresh['shape']) == ([0.25], [3, 1, 40])


def test_a_patched_function_can_still_be_pickled():
    thin_images.install()
    assert pickle.loads(pickle.dumps(mmcv.imresize)) is mmcv.imresize
