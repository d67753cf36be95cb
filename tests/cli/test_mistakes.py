"""Slips that would otherwise train or score something other than what was meant."""

import json

import pytest
from helpers.engine import Project

from retina_plugin.commands.cli import main


@pytest.fixture(scope='module')
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp('project'))


@pytest.mark.parametrize('key', ['optim_wrapper.optimizer.lrr', 'model.bbox_head.loss_cls.gama'])
def test_a_mistyped_key_is_named(project, key, tmp_path, capsys):
    assert project.train(tmp_path, f'{key}=1') == 1
    assert f"has no setting '{key.rpartition('.')[2]}'" in capsys.readouterr().err


def test_a_sweep_or_an_unused_miner_is_not_trained_as_the_baseline(project, tmp_path, capsys):
    assert project.train(tmp_path, config='paper/ablation_ohem') == 1
    assert 'retina benchmark' in capsys.readouterr().err
    miner = 'model.train_cfg.miner.type=OHEMAnchorMiner'
    assert project.train(tmp_path, miner, config=project.stock_config) == 1
    assert 'PriorRetinaHead' in capsys.readouterr().err


def test_forgotten_flags_lose_nothing(project, tmp_path, capsys):
    assert project.train(tmp_path, '--epochs', 2, '--image-size', 96) == 0
    assert project.train(tmp_path, '--epochs', 2, '--resume') == 0
    assert '--image-size 96' in capsys.readouterr().out  # It says which flags it kept.

    saved = (tmp_path / 'ours.py').read_bytes()
    assert project.test(tmp_path, tmp_path / 'model.pth') == 0
    assert (tmp_path / 'ours.py').read_bytes() == saved

    assert project.train(tmp_path, '--epochs', 1) == 0
    earlier = capsys.readouterr().out.partition('--resume --work-dir ')[2].split()[0]
    assert project.train(earlier, '--epochs', 3, '--image-size', 96, '--resume') == 0
    assert 'at step 8 of 12' in capsys.readouterr().out


def test_steps_counted_for_another_batch_are_pointed_out(project, tmp_path, capsys):
    config = tmp_path / 'steps.py'
    config.write_text(
        f'_base_ = {str(project.config)!r}\nparam_scheduler = None\n'
        "train_cfg = dict(_delete_=True, type='IterBasedTrainLoop', max_iters=7)\n"
    )
    assert project.train(tmp_path / 'run', config=config) == 0
    assert '--epochs 16' in capsys.readouterr().out  # 7 steps of 16, over 7 images.


def test_check_still_counts_for_a_model_with_no_anchors(project, capsys):
    fcos = 'mmdet::fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py'
    assert main(['check', str(project.data), '--config', fcos, '--json']) == 0
    assert json.loads(capsys.readouterr().out)['splits']['train']['boxes'] == 6
