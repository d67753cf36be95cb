"""MMDetection's own tools, on our configs and on the files of a run."""

import re
import sys
from unittest.mock import Mock

import pytest
from helpers.engine import Project
from mmengine import Config

import retina_plugin as rp
from retina_plugin.commands import tool
from retina_plugin.commands.cli import main
from retina_plugin.modelfile.file import load_model


@pytest.fixture(scope='module')
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp('tools')
    project, work = Project(folder), folder / 'run'
    assert project.train(work, '--epochs', 1) == 0
    rp.evaluate(work / 'model.pth', config=work / 'ours.py', out=work / 'found.pkl')
    return work


def test_alone_it_lists_the_scripts(capsys):
    assert main(['tool']) == 0
    listed = capsys.readouterr().out.split()
    assert {'browse_dataset', 'mot/browse_dataset', 'print_config', 'train'} <= set(listed)
    assert 'mmdet_handler' not in listed  # A module for TorchServe to import.


def test_a_wrong_name_is_corrected():
    with pytest.raises(rp.UserError, match="Did you mean 'get_flops'"):
        rp.tool('get_flop')


def test_a_missing_library_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, 'seaborn', None)
    assert main(['tool', 'analyze_logs', '--help']) == 1
    assert capsys.readouterr().err == 'error: analyze_logs needs seaborn: pip install seaborn\n'


def test_flags_are_the_tools_own(capsys):
    before = list(sys.argv), list(sys.path)
    assert main(['tool', 'test_robustness', '--help']) == 0  # It imports another tool.
    assert '--corruptions' in capsys.readouterr().out
    assert main(['tool', 'print_config', '--wrong']) == 1
    assert (sys.argv, sys.path) == before


@pytest.mark.parametrize(
    ('name', 'head'),
    [
        ('retinanet_r50_fpn_focal', 'PriorRetinaHead'),
        ('mmdet::atss/atss_r50_fpn_1x_coco', 'ATSSHead'),
    ],
)
def test_print_config_takes_a_configs_name(name, head, tmp_path):
    rp.tool('print_config', [name, '--save-path', tmp_path / 'whole.py'])
    assert Config.fromfile(tmp_path / 'whole.py').model.bbox_head.type == head


def test_a_folder_may_have_a_configs_name():
    words = ['run/a.py', '--output-dir', 'retinanet_r50_fpn_focal']
    assert tool._with_config_found(words) == words


def test_browse_dataset_draws_each_training_image(run):
    rp.tool('browse_dataset', [run / 'ours.py', '--not-show', '--output-dir', run / 'seen'])
    assert len(list((run / 'seen').iterdir())) == 7


def test_get_flops_counts_the_weights(run, capsys):
    rp.tool('get_flops', [run / 'ours.py', '--num-images', 1])
    weights = sum(each.numel() for each in load_model(run / 'model.pth').build().parameters())
    printed = re.search(r'Params: ([\d.]+)K', capsys.readouterr().out)[1]
    assert float(printed) == pytest.approx(weights / 1000, abs=0.001)


def test_confusion_matrix_reads_what_test_dumped(run):
    rp.tool('confusion_matrix', [run / 'ours.py', run / 'found.pkl', run / 'matrix'])
    assert (run / 'matrix/confusion_matrix.png').exists()


def test_analyze_logs_plots_the_loss_and_the_ap(run, monkeypatch):
    monkeypatch.setitem(sys.modules, 'seaborn', Mock())  # It only sets the plot's style.
    log = min(run.glob('*/vis_data/scalars.json'))
    words = ['plot_curve', log, '--keys', 'loss', 'bbox_mAP', '--out', run / 'loss.png']
    rp.tool('analyze_logs', words)
    assert (run / 'loss.png').exists()
