import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from mmdet.registry import MODELS

from retina_plugin import UserError, models
from retina_plugin.commands.benchmark import variants
from retina_plugin.commands.records.benchmark import Benchmark
from retina_plugin.config.catalog import config_path, load_config, shipped_configs

ROOT = Path(__file__).parents[1]


def readme_config(name, folder):
    text = re.search(rf'```python\n(# {name}\n.*?)```', (ROOT / 'README.md').read_text(), re.S)[1]
    (folder / name).write_text(text)
    return folder / name


@pytest.mark.parametrize('name', [name for name in shipped_configs() if 'rcnn' not in name])
def test_every_config_and_sweep_row_builds_its_head(name):
    for variant in variants(Benchmark(name)):
        assert not variant.errors
        model = variant.cfg.model
        head = MODELS.build({**model.bbox_head, 'train_cfg': model.train_cfg})
        assert isinstance(head, models.PriorRetinaHead), variant.name


@pytest.mark.parametrize(
    ('name', 'millions'),  # As MMDetection's own RetinaNet configs have.
    [('r18', 21.41), ('r50', 37.97), ('r101', 56.96)],
)
def test_networks_have_stocks_size(name, millions):
    with torch.device('meta'):
        model = MODELS.build({**load_config(f'retinanet_{name}_fpn_focal').model})
    assert sum(each.numel() for each in model.parameters()) / 1e6 == pytest.approx(
        millions, abs=0.01
    )


@pytest.mark.parametrize(
    ('word', 'name'),
    [
        ('fast', 'retinanet_efficientnet_fpn_focal'),
        ('default', 'retinanet_dinov2_fpn_focal_one_pass'),
        ('accurate', 'retinanet_dinov2_base_fpn_focal'),
    ],
)
def test_a_word_names_each_recipe(word, name):
    assert Path(config_path(word)) == ROOT / f'configs/{name}.py'


def test_an_unknown_name_gets_a_line_on_each_config():
    with pytest.raises(UserError, match="Did you mean 'fast'") as refusal:
        config_path('fats')
    lines = str(refusal.value).splitlines()[1:]
    purposes = dict(line.strip().partition(': ')[::2] for line in lines)
    assert [*purposes][:3] == ['default', 'fast', 'accurate']
    assert set(purposes) >= set(shipped_configs())
    assert all(purpose.endswith('.') for purpose in purposes.values()), purposes


@pytest.mark.parametrize(('row', 'name'), [('GHM', 'ghm'), ('Sampling-Free', 'sampling_free')])
def test_the_rivals_have_the_settings_of_their_own_configs(row, name):
    rows = variants(Benchmark('paper/retinanet_r50_fpn_paper', sweep='sweeps/rivals'))
    (swept,) = (each.cfg for each in rows if each.name.endswith(row))
    published = load_config(f'paper/retinanet_r50_fpn_{name}').model
    if row == 'Sampling-Free':  # The sweep has one alpha for cross entropy, and one score floor.
        published.bbox_head.loss_cls.alpha = 0.75
        published.test_cfg.score_thr = swept.model.test_cfg.score_thr
    assert swept.model == published


def test_the_readmes_config_inherits_from_ours(tmp_path):
    head = MODELS.build(load_config(readme_config('my_retinanet.py', tmp_path)).model).bbox_head
    assert (head.loss_cls.gamma, head.loss_cls.cutoff, head.label_smoothing) == (1.5, 0.5, 0.02)


def test_custom_imports_is_enough_in_a_new_process(tmp_path):
    program = (
        'from mmengine import Config; cfg = Config.fromfile("my_atss.py")\n'
        'from mmdet.registry import MODELS; print(MODELS.build(cfg.model).bbox_head.loss_cls)'
    )
    readme_config('my_atss.py', tmp_path)
    done = subprocess.run([sys.executable, '-c', program], cwd=tmp_path, capture_output=True)
    assert b'CutoffFocalLoss' in done.stdout, done.stderr


def test_an_unknown_name_lists_the_known():
    with pytest.raises(UserError, match='retinanet_r18_fpn_focal_small'):
        config_path('retinanet_r19')


def test_the_model_index_points_at_configs():
    index = yaml.safe_load((ROOT / 'model-index.yml').read_text())
    entries = [
        m for file in index['Import'] for m in yaml.safe_load((ROOT / file).read_text())['Models']
    ]
    assert entries and all((ROOT / entry['Config']).is_file() for entry in entries)
    for entry in entries:  # Measured or published, and it says which.
        assert len(entry['Metadata'].keys() & {'Commands', 'Source'}) == 1, entry['Name']


def test_the_wheel_lists_every_package():
    listed = set(re.findall(r'^    (retina_plugin[\w.]*)$', (ROOT / 'setup.cfg').read_text(), re.M))
    files = [*ROOT.glob('retina_plugin/**/*.py'), *ROOT.glob('configs/**/*.py')]
    folders = {'.'.join(file.parent.relative_to(ROOT).parts) for file in files}
    assert listed == {re.sub('^configs', 'retina_plugin.configs', name) for name in folders}
