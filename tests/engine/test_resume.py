import math
import resource
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from helpers.engine import (
    BY_STEP,
    STEPS,
    Mishap,
    assert_same_state,
    finish,
    mishap,
    read,
    start,
    train_and_die_at,
    write_coco,
)

from retina_plugin.commands.cli import main
from retina_plugin.engine.checkpoints.folder import CheckpointFolder, claim


def names(work):
    return [path.name for path in CheckpointFolder(work, 'epoch_{}.pth').saved()]


def test_resuming_an_epoch_is_bit_identical_whatever_the_seed_and_workers(
    project, unbroken, tmp_path
):
    other = ('randomness.seed=None', 'train_dataloader.num_workers=1')
    assert project.train(tmp_path, '--resume', unbroken[0] / 'epoch_1.pth', *other) == 0
    assert Mishap.seen == unbroken[1][STEPS:]
    assert_same_state(tmp_path / 'epoch_3.pth', unbroken[0] / 'epoch_3.pth')


@pytest.mark.parametrize(
    ('what', 'step', 'status', 'name'),
    [
        ('SIGTERM', 6, 143, 'epoch_2_step_2.pth'),
        ('SIGINT', 8, 130, 'epoch_2_step_4.pth'),
        ('val_SIGTERM', 12, 143, 'epoch_3.pth'),
    ],
)
def test_a_signal_saves_and_the_run_carries_on_exactly(
    project, unbroken, tmp_path, what, step, status, name
):
    handler = signal.getsignal(signal.SIGINT)
    assert project.train(tmp_path, *mishap(what, step)) == status
    assert signal.getsignal(signal.SIGINT) is handler
    assert (tmp_path / 'last_checkpoint').read_text() == str(tmp_path / name)
    assert project.train(tmp_path, '--resume') == 0
    assert Mishap.seen == unbroken[1][step:]
    assert_same_state(tmp_path / 'epoch_3.pth', unbroken[0] / 'epoch_3.pth')
    assert (tmp_path / 'metrics.json').read_text() == (unbroken[0] / 'metrics.json').read_text()


def test_a_signal_to_the_loaders_workers_too_still_saves(project, tmp_path):
    workers = ('train_dataloader.num_workers=1', 'train_dataloader.persistent_workers=True')
    argv = project.argv('train', tmp_path, *mishap('group_SIGTERM', 6), *workers)
    assert finish(start(main, (argv,), tmp_path / 'out.txt')) == 143
    assert 'Traceback' not in (tmp_path / 'out.txt').read_text()
    assert names(tmp_path)[-1] == 'epoch_2_step_2.pth'


def test_half_accumulated_gradients_survive_in_a_run_counted_in_steps(project, tmp_path):
    options = (*BY_STEP, 'optim_wrapper.accumulative_counts=3')
    assert project.train(tmp_path / 'a', *options) == 0
    seen = list(Mishap.seen)
    assert project.train(tmp_path / 'b', *options, *mishap('SIGTERM', 5)) == 143
    assert read(tmp_path / 'b/iter_5.pth')['optimizer']['pending_grads']
    assert project.train(tmp_path / 'b', '--resume', *options) == 0
    assert Mishap.seen == seen[5:]
    assert_same_state(tmp_path / 'a/iter_7.pth', tmp_path / 'b/iter_7.pth')


def test_more_epochs_take_up_the_longer_schedule(project, finished, capsys):
    assert project.train(finished, '--resume', '--epochs', 4) == 0
    assert 'takes up the present schedule' in capsys.readouterr().out
    peak = 0.01 * math.sqrt(2 / 16)
    expected = [peak * (1 + math.cos(math.pi * done / 16)) / 2 for done in range(12, 16)]
    assert [lr for _, lr, _ in Mishap.seen] == pytest.approx(expected)


def test_another_batch_size_resumes_at_the_same_epoch(project, unbroken, tmp_path):
    assert project.train(tmp_path, '--resume', unbroken[0] / 'epoch_2.pth', '--batch-size', 4) == 0
    assert [step for step, _, _ in Mishap.seen] == [5, 6]
    assert len({name for _, _, batch in Mishap.seen for name in batch}) == 7


def test_a_damaged_newest_file_is_passed_over(project, unbroken, finished, capsys):
    newest = finished / 'epoch_3.pth'
    content = bytearray(newest.read_bytes())
    start = content.index(read(newest)['state_dict']['backbone.conv1.weight'].numpy().tobytes())
    content[start : start + 64] = bytes(64)
    newest.write_bytes(content)
    assert project.train(finished, '--resume') == 0
    assert 'Passing over epoch_3.pth' in capsys.readouterr().out
    assert_same_state(newest, unbroken[0] / 'epoch_3.pth')


def test_what_cannot_be_resumed_is_refused(project, finished, tmp_path, capsys):
    other = write_coco(tmp_path / 'other', classes=('ant', 'bee', 'fly'))
    assert project.train(finished, '--resume', data=other) == 1
    assert 'other classes (cat, dog, owl)' in capsys.readouterr().err
    assert project.train(finished, '--resume', 'optim_wrapper.optimizer.type=SGD') == 1
    assert 'another optimiser' in capsys.readouterr().err
    assert project.train(finished, '--resume', finished / 'model.pth') == 1
    assert '--load-from' in capsys.readouterr().err
    for name in names(finished):
        (finished / name).write_bytes(b'')
    assert project.train(finished, '--resume') == 1
    assert 'Every checkpoint' in capsys.readouterr().err


def test_config_text_in_a_checkpoint_is_not_run(project, finished, tmp_path):
    checkpoint = read(finished / 'epoch_3.pth')
    text = f'open({str(tmp_path / "ran")!r}, "w")'
    checkpoint['meta'].update(config=text, cfg=text)
    torch.save(checkpoint, finished / 'epoch_3.pth')
    assert project.train(finished, '--resume') == 0
    assert not (tmp_path / 'ran').exists()


def test_a_new_run_moves_the_earlier_one_aside(project, unbroken, finished, capsys):
    assert project.train(finished, '--epochs', 1, f'load_from={finished / "model.pth"}') == 0
    (earlier,) = finished.glob('earlier_*')
    assert str(earlier) in capsys.readouterr().out
    for name in ('epoch_1.pth', 'epoch_3.pth', 'model.pth', 'metrics.json'):
        assert (earlier / name).read_bytes() == (unbroken[0] / name).read_bytes()
    assert names(finished) == ['epoch_1.pth']


def test_only_the_runs_own_checkpoints_and_partial_files_are_deleted(project, unbroken, tmp_path):
    for name in ('epoch_1.pth', 'epoch_2.pth'):
        shutil.copy(unbroken[0] / name, tmp_path)
    for name in ('epoch_0.pth', '.notes.1.tmp', '.lock', '.epoch_3.pth.1.tmp'):
        (tmp_path / name).write_text('mine')
    keep_one = 'default_hooks.checkpoint.max_keep_ckpts=1'
    assert project.train(tmp_path, '--resume', tmp_path / 'epoch_2.pth', keep_one) == 0
    assert names(tmp_path) == ['epoch_0.pth', 'epoch_2.pth', 'epoch_3.pth']
    assert (tmp_path / '.notes.1.tmp').read_text() == (tmp_path / '.lock').read_text() == 'mine'
    assert not (tmp_path / '.epoch_3.pth.1.tmp').exists()


def test_a_folder_in_use_is_refused(project, finished, tmp_path):
    with claim(finished):
        assert finish(start(main, (project.argv('train', finished),), tmp_path / 'out.txt')) == 1
    assert 'Another run is training' in (tmp_path / 'out.txt').read_text()
    assert len(names(finished)) == 3


def test_a_failed_write_leaves_the_last_checkpoint(project, unbroken, tmp_path, capsys):
    shutil.copy(unbroken[0] / 'epoch_1.pth', tmp_path)
    size = (tmp_path / 'epoch_1.pth').stat().st_size
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size // 2, limits[1]))  # As a full disk would.
    try:
        status = project.train(tmp_path, '--resume', 'default_hooks.checkpoint.max_keep_ckpts=1')
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    assert f'Could not write {tmp_path / "epoch_2.pth"}' in capsys.readouterr().err
    assert names(tmp_path) == ['epoch_1.pth']
    assert_same_state(tmp_path / 'epoch_1.pth', unbroken[0] / 'epoch_1.pth')


def test_kills_in_the_middle_of_saves_lose_nothing(project, unbroken, tmp_path):
    work = tmp_path / 'work'
    work.mkdir()
    shutil.copy(unbroken[0] / 'epoch_1.pth', work)
    argv = project.argv('train', work, '--resume', 'default_hooks.checkpoint.max_keep_ckpts=1')
    newest = []
    for call in (1, 2, 5, 2, 9):
        assert finish(start(train_and_die_at, (argv, call), tmp_path / 'out.txt')) == -9
        newest.append(max(read(work / name)['meta']['epoch'] for name in names(work)))
    assert newest == [1, 1, 2, 2, 3]
    assert main(argv) == 0
    assert not list(work.glob('.*.tmp'))
    assert_same_state(work / 'epoch_3.pth', unbroken[0] / 'epoch_3.pth')
    assert (work / 'metrics.json').read_text() == (unbroken[0] / 'metrics.json').read_text()


def test_a_checkpoint_from_the_stock_runner_resumes(project, tmp_path):
    stock = dict(config=project.stock_config)
    assert project.train(tmp_path, '--epochs', 1, 'runner_type=Runner', **stock) == 0
    assert project.train(tmp_path, '--epochs', 2, '--resume', **stock) == 0
    assert names(tmp_path) == ['epoch_1.pth', 'epoch_2.pth']
    assert read(tmp_path / 'epoch_2.pth')['meta']['iter'] == 2 * STEPS


def test_files_open_in_plain_torch(unbroken):
    code = 'import sys, torch; [torch.load(name, weights_only=True) for name in sys.argv[1:]]'
    files = [unbroken[0] / name for name in ('epoch_3.pth', 'model.pth')]
    assert subprocess.run([sys.executable, '-c', code, *files]).returncode == 0


def test_checkpoints_are_ordered_by_name(tmp_path):
    expected = ['epoch_2.pth', 'epoch_10_step_9.pth', 'epoch_10_step_11.pth', 'epoch_10.pth']
    for name in [*reversed(expected), 'epoch_best.pth', 'my_epoch_99.pth']:
        (tmp_path / name).touch()
    assert names(tmp_path) == expected
    CheckpointFolder(tmp_path, 'epoch_{}.pth').prune(1)
    assert {p.name for p in tmp_path.iterdir()} == {
        expected[-1],
        'epoch_best.pth',
        'my_epoch_99.pth',
    }
