import json
import os
import re
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers.engine import (
    assert_same_state,
    average_precisions,
    mishap,
    read,
    run_ranks,
    write_coco,
)
from mmengine.dist import init_dist

from retina_plugin.engine import launch
from retina_plugin.errors import UserError

TORCHRUN = ('--launcher', 'pytorch')


def test_two_ranks_give_one_ranks_gradient_though_one_image_is_empty(project, tmp_path):
    data = write_coco(tmp_path / 'data', dict(train=2, val=1))
    one_step = (
        *('--epochs', 1, 'param_scheduler=None', 'custom_hooks=None'),
        *('train_dataloader.dataset.pipeline.2.scale=[(64,64),(64,64)]',),
        *('train_dataloader.dataset.pipeline.3.prob=0.0', 'optim_wrapper.optimizer.type=SGD'),
    )
    for name, lr in (('start', 0.0), ('one', 8.0)):  # Scaled by 2 / 16, so a step is the gradient.
        rate = f'optim_wrapper.optimizer.lr={lr}'
        assert project.train(tmp_path / name, *one_step, rate, data=data) == 0
    argv = project.argv(
        'train', tmp_path / 'two', *one_step, rate, '--batch-size', 1, *TORCHRUN, data=data
    )
    statuses, outputs = run_ranks(argv, tmp_path)
    assert statuses == [0, 0], outputs
    assert 'Total batch 2 (1 per rank x 2 ranks' in outputs[0]
    start, one, two = (
        read(tmp_path / name / 'epoch_1.pth')['state_dict'] for name in ('start', 'one', 'two')
    )
    for key in ('bbox_head.retina_cls.bias', 'bbox_head.retina_reg.bias'):
        assert (one[key] - start[key]).abs().max() > 1e-2
    torch.testing.assert_close(two, one, rtol=1e-4, atol=1e-5)


def test_slurm_scores_an_odd_number_of_images_as_one_process_does(project, unbroken, tmp_path):
    scontrol = tmp_path / 'scontrol'
    scontrol.write_text('#!/bin/sh\n[ "$3" = "node[1-2]" ] && printf "127.0.0.1\\nnode2\\n"\n')
    scontrol.chmod(0o755)
    argv = project.argv(
        'test',
        tmp_path,
        unbroken[0] / 'model.pth',
        '--split',
        'val',
        '--launcher',
        'slurm',
        '--batch-size',
        2,
    )
    statuses, outputs = run_ranks(
        argv,
        tmp_path,
        names=('SLURM_PROCID', 'SLURM_NTASKS', 'SLURM_LOCALID'),
        SLURM_NODELIST='node[1-2]',
        PATH=f'{tmp_path}{os.pathsep}{os.environ["PATH"]}',
    )
    assert statuses == [0, 0], outputs
    two, one = (json.loads((w / 'metrics.json').read_text()) for w in (tmp_path, unbroken[0]))
    assert two['coco/bbox_mAP'] > 0
    assert average_precisions(two) == pytest.approx(average_precisions(one), abs=1e-6)


def test_a_job_survives_a_signal_to_one_rank_and_the_death_of_one(project, tmp_path):
    options = (*TORCHRUN, '--resume', '--amp', '--batch-size', 1, '--epochs', 2)
    options += ('optim_wrapper.accumulative_counts=3',)

    def run(name, *extra):
        return run_ranks(project.argv('train', tmp_path / name, *options, *extra), tmp_path)

    statuses, outputs = run('whole')
    assert statuses == [0, 0], outputs
    statuses, outputs = run('broken', *mishap('SIGTERM', 3, rank=1))
    assert statuses == [143, 143], outputs
    assert (tmp_path / 'broken/epoch_1_step_3.pth').exists()
    statuses, outputs = run('broken', *mishap('SIGKILL', 6, rank=1))
    assert statuses == [1, -9], outputs
    assert 'Lost contact' in outputs[0] and 'Traceback' not in outputs[0]
    statuses, outputs = run('broken')
    assert statuses == [0, 0], outputs
    assert_same_state(tmp_path / 'whole/epoch_2.pth', tmp_path / 'broken/epoch_2.pth')


def test_ranks_may_have_unequal_shares_of_validation_and_no_shared_folder(
    project, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / '.dist_test').touch()  # MMEngine would pass results through a folder of this name.
    options = ('--epochs', 1, 'val_dataloader.sampler.round_up=False')
    statuses, outputs = run_ranks(project.argv('train', tmp_path, *TORCHRUN, *options), tmp_path)
    assert statuses == [0, 0], outputs
    assert project.train(tmp_path / 'one', '--resume', tmp_path / 'epoch_1.pth', *options) == 0
    two, one = (json.loads((w / 'metrics.json').read_text()) for w in (tmp_path, tmp_path / 'one'))
    assert two == pytest.approx({**one, 'step': 2}, abs=1e-5)


def test_one_ranks_bad_loss_stops_both(project, tmp_path):
    argv = project.argv('train', tmp_path, *TORCHRUN, *mishap('bad_pixels', 3, rank=1))
    statuses, outputs = run_ranks(argv, tmp_path)
    assert statuses == [1, 1], outputs
    assert all('diverged at step 3' in output for output in outputs)
    assert [path.name for path in tmp_path.glob('*.pth')] == ['epoch_1.pth']


def test_a_launcher_that_did_not_start_us_is_named(project, tmp_path, capsys, monkeypatch):
    monkeypatch.delenv('SLURM_PROCID', raising=False)
    monkeypatch.setenv('LOCAL_RANK', '0')
    assert project.train(tmp_path, '--launcher', 'slurm') == 1
    assert 'Start the command with srun' in capsys.readouterr().err


@pytest.mark.parametrize(('visible', 'card'), [(1, 0), (4, 3), (2, None)])
def test_a_slurm_task_takes_a_card_that_it_can_see(visible, card):
    task = dict(SLURM_PROCID='3', SLURM_LOCALID='3', SLURM_NTASKS='4', SLURM_NODELIST='node')
    with (
        mock.patch.dict(os.environ, task),
        mock.patch('torch.cuda.device_count', return_value=visible),
        mock.patch('torch.cuda.set_device') as set_device,
        mock.patch('torch.distributed.init_process_group'),
        mock.patch('torch.multiprocessing.set_start_method'),
        mock.patch('subprocess.getoutput', return_value='127.0.0.1'),
    ):
        if card is None:
            with pytest.raises(UserError, match='at most 2'):
                launch.require_own_gpu('slurm')
        else:
            launch.require_own_gpu('slurm')
            init_dist('slurm', backend='nccl')
            set_device.assert_called_once_with(card)
            assert os.environ['LOCAL_RANK'] == str(card)  # DDP's device.


@pytest.mark.parametrize(('status', 'expected'), [(0, 0), (1, 1), (143, 0)])
def test_the_manuals_slurm_script_requeues_only_a_run_that_was_stopped(status, expected, tmp_path):
    page = (Path(__file__).parents[2] / 'docs/training.md').read_text()
    script = re.search(r'(?s)```sh\n(#!/bin/sh\n#SBATCH.*?)```', page)[1]
    stand_ins = f'srun() {{ return {status}; }}\nscontrol() {{ echo "$@"; }}\n'
    done = subprocess.run(
        ['sh', '-c', stand_ins + script],
        env=dict(PATH=os.environ['PATH'], SLURM_JOB_ID='7'),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (expected, 'requeue 7\n' * (status == 143))


@pytest.mark.parametrize(('tool', 'files'), [('train', ['a b.py']), ('test', ['a b.py', 'm.pth'])])
def test_the_scripts_hand_their_arguments_to_torchrun(tool, files, tmp_path):
    python = tmp_path / 'python'
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    python.chmod(0o755)
    tools = Path(__file__).parents[2] / 'tools'
    env = dict(PATH=os.environ['PATH'], PYTHON=str(python), NNODES='2', NODE_RANK='1', PORT='7')
    command = [tools / f'dist_{tool}.sh', *files, '4', '--data', 'my data']
    assert subprocess.check_output(command, env=env, text=True).splitlines() == [
        *('-m', 'torch.distributed.run', '--nnodes=2', '--node-rank=1', '--nproc-per-node=4'),
        *('--master-addr=127.0.0.1', '--master-port=7', str(tools / f'{tool}.py'), *files),
        *('--launcher', 'pytorch', '--data', 'my data'),
    ]
