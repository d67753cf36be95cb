"""Runs that are set up, stopped or repeated in the ways that people do."""

import errno
import io
import json
import os
import shutil
from unittest import mock

import pytest
import torch
from helpers.engine import OURS, Mishap, assert_same_state, mishap, read, write_coco
from mmengine.visualization import LocalVisBackend

import retina_plugin as rp
from retina_plugin.commands.cli import main
from retina_plugin.commands.records.train import Train
from retina_plugin.commands.resuming import flags_to_save, with_kept_flags
from retina_plugin.commands.train import _with_kept_flags
from retina_plugin.commands.trained import compare
from retina_plugin.config.catalog import load_config
from retina_plugin.engine.checkpoints.folder import claim
from retina_plugin.engine.checkpoints.settings import saved_flags

NO_VALIDATION = ('val_cfg=None', 'val_dataloader=None', 'val_evaluator=None')


def config_with(folder, text):
    path = folder / 'mine.py'
    path.write_text(f'{OURS}\n{text}\n', encoding='utf-8')
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob('*') if path.is_file()}


@pytest.mark.parametrize(
    ('settings', 'source'), [('', 'iter_6.pth'), (', save_optimizer=False', 'epoch_1.pth')]
)
def test_a_second_checkpoint_hook_trains_and_resumes(
    project, unbroken, tmp_path, capsys, settings, source
):
    hook = f"dict(type='CheckpointHook', by_epoch=False, interval=2{settings})"
    where = dict(config=config_with(tmp_path, f'custom_hooks.append({hook})'))
    work = tmp_path / 'work'
    assert project.train(work, *mishap('bad_pixels', 7), **where) == 1
    assert project.train(work, '--resume', **where) == 0
    assert f'Resumed from {work / source}' in capsys.readouterr().out
    assert_same_state(work / 'epoch_3.pth', unbroken[0] / 'epoch_3.pth')
    assert (work / 'iter_2.pth').exists() and (work / 'epoch_1.pth').exists()

    assert project.train(work, '--resume', work / 'epoch_2.pth', '--epochs', 2, **where) == 0
    assert max(int(path.stem[5:]) for path in work.glob('iter_*.pth')) == 8


@pytest.mark.parametrize(
    ('patience', 'expected'), [(0, [1, 1, 0.5, 0.25, 0.125]), (1, [1, 1, 1, 0.5, 0.5])]
)
def test_a_plateau_scheduler_misses_no_fall_in_a_longer_run(project, tmp_path, patience, expected):
    never_better = "rule='greater', threshold=10, threshold_rule='abs', monitor='coco/bbox_mAP'"
    plateau = f"dict(type='ReduceOnPlateauLR', factor=0.5, patience={patience}, {never_better})"
    where = dict(config=config_with(tmp_path, f'param_scheduler = [{plateau}]'))
    one_step = ('--batch-size', 16, 'train_cfg.val_interval=1')
    rates = []
    for epochs in (3, 4, 5):
        assert project.train(tmp_path, '--resume', '--epochs', epochs, *one_step, **where) == 0
        rates += [rate / 0.01 for _, rate, _ in Mishap.seen]
    assert rates == pytest.approx(expected)


@pytest.mark.parametrize('splits', [dict(train=10), dict(train=10, test=2), dict(train=10, val=2)])
def test_with_no_validation_every_training_image_is_trained_on(project, tmp_path, splits):
    data = write_coco(tmp_path / 'data', splits)
    assert project.train(tmp_path / 'work', '--epochs', 1, *NO_VALIDATION, data=data) == 0
    seen = sorted(name for _, _, batch in Mishap.seen for name in batch)
    assert seen == [f'train{index}.png' for index in range(10)]


def test_a_resumed_run_keeps_its_flags_from_any_folder(project, tmp_path, monkeypatch, capsys):
    flags = ['--epochs', 2, '--batch-size', 3, '--augment', 'aerial', '--image-size', 96]
    flags += ['--missing-labels', '--rename', 'cat=lynx', '--data', 'data', '--cfg-options']
    flags += ['optim_wrapper.optimizer.type=Adam', 'model.bbox_head.loss_cls.gamma=1']
    monkeypatch.chdir(project.data.parent)

    def train(name, *words):
        return main(['train', *map(str, (project.config, '--work-dir', tmp_path / name, *words))])

    assert train('whole', *flags) == 0
    assert train('broken', *flags, *mishap('SIGTERM', 1)) == 143
    monkeypatch.chdir(tmp_path)
    assert train('broken', '--resume', '--cfg-options', 'custom_hooks.1.what=SIGTERM') == 0
    assert '--augment aerial' in capsys.readouterr().out
    assert_same_state(tmp_path / 'whole/epoch_2.pth', tmp_path / 'broken/epoch_2.pth')


def kept(first, **second):
    checkpoint = dict(meta=dict(flags=flags_to_save(Train(**first))))
    return with_kept_flags(Train(resume=True, **second), checkpoint)[0].given()


@pytest.mark.parametrize(
    ('first', 'second', 'expected'),
    [
        (dict(config='fast', work_dir='a', seed=0), {}, dict(config='fast', seed=0)),
        (dict(epochs=2), dict(epochs=5), dict(epochs=5)),
        (dict(amp=True), dict(no_amp=True), dict(no_amp=True)),
        (dict(cfg_options={'train_cfg': {'max_epochs': 2}}), dict(epochs=5), dict(epochs=5)),
        (
            dict(cfg_options={'model.neck': dict(num_outs=4, start_level=0)}),
            dict(cfg_options={'model.neck.num_outs': 5}),
            dict(cfg_options={'model.neck.start_level': 0, 'model.neck.num_outs': 5}),
        ),
    ],
)
def test_what_is_given_again_replaces_what_was_kept(first, second, expected):
    assert kept(first, **second) == dict(expected, resume=True)


@pytest.mark.parametrize(
    'first',
    [
        dict(config='mine.py'),
        dict(config='mmdet::../../mine.py'),
        dict(cfg_options={'custom_imports.imports': ['mine']}),
        dict(cfg_options={'custom_hooks': [dict(type='mine.Hook')]}),
        dict(cfg_options={'optim_wrapper.constructor': 'mine'}),
        dict(cfg_options={'model.teacher_config': 'mine.py'}),
    ],
)
def test_a_checkpoint_does_not_choose_what_code_runs(first):
    with pytest.raises(rp.UserError, match='(?s)mine.* again'):
        kept(first)
    assert kept(first, **first) == dict(first, resume=True)


@pytest.mark.parametrize(
    'text',
    [
        "train_dataloader = {'batch_size': 6, 'steps': [{'type': 'RandomView', 'augment': 'none'}]}"
        "\noptim_wrapper = {'type': 'GuardedAmpOptimWrapper', 'clip': inf}",
        "train_dataloader = dict(batch_size=6, steps=[dict(type='RandomView', augment='none')])"
        "\noptim_wrapper = dict(type='AmpOptimWrapper')",
    ],
)
def test_an_older_checkpoint_shows_some_flags_in_its_config(text):
    assert saved_flags(dict(meta=dict(cfg=text))) == dict(batch_size=6, amp=True, augment='none')


WINDOWS = 'retinanet_dinov2_fpn_focal'


@pytest.mark.parametrize(
    ('typed', 'saved', 'resumed'),
    [
        (None, {}, WINDOWS),
        (None, dict(load_from='epoch_3.pth', resume=True), WINDOWS),
        (None, dict(load_from='model.pth'), None),  # That file brings its own network.
        (None, {'model.backbone.reach': 640}, None),
        (f'{WINDOWS}_plus', {}, f'{WINDOWS}_plus'),
    ],
)
def test_a_run_of_the_earlier_default_resumes_as_that(typed, saved, resumed):
    cfg = load_config(WINDOWS)
    cfg.merge_from_dict(saved)
    checkpoint = dict(meta=dict(cfg=cfg.pretty_text))
    options, _ = with_kept_flags(Train(typed, resume=True), checkpoint)
    assert options.config == resumed


def test_such_a_run_is_found_in_the_folder_that_it_was_given(finished, tmp_path, monkeypatch):
    checkpoint = read(next(finished.glob('epoch_*.pth')))
    del checkpoint['meta']['flags']
    checkpoint['meta']['cfg'] = load_config(WINDOWS).pretty_text
    folder = tmp_path / 'elsewhere' / 'work_dirs' / WINDOWS
    folder.mkdir(parents=True)
    torch.save(checkpoint, folder / 'epoch_1.pth')
    monkeypatch.chdir(tmp_path / 'elsewhere')
    options, _ = _with_kept_flags(Train(resume=True))
    assert options.config == WINDOWS


def test_a_refused_command_writes_nothing_into_a_live_runs_folder(project, finished, capsys):
    with claim(finished):
        before = contents(finished)
        folders = set(finished.iterdir())
        assert project.train(finished, '--epochs', 9) == 1
        assert project.train(finished, '--resume') == 1
        assert contents(finished) == before and set(finished.iterdir()) == folders
    assert capsys.readouterr().err.count('Another run is training') == 2


def test_a_refused_resume_leaves_the_saved_config(project, finished):
    before = (finished / 'ours.py').read_text()
    assert project.train(finished, '--resume', 'optim_wrapper.optimizer.type=SGD') == 1
    assert (finished / 'ours.py').read_text() == before


def no_space(*given, **named):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize('file', ['log', 'scalars'])
def test_a_disk_that_fills_ends_the_run_with_a_message(project, tmp_path, capsys, file):
    def fill(hook, runner, *given, **named):
        if runner.iter == 5 and file == 'log':
            runner.logger.handlers[-1].flush = no_space
        elif runner.iter == 5:
            runner.visualizer.get_backend(LocalVisBackend.__name__).add_scalars = no_space

    with mock.patch.object(Mishap, 'before_train_iter', fill):
        assert project.train(tmp_path) == 1
    error = capsys.readouterr().err
    assert 'No space left on device' in error and 'Traceback' not in error
    assert project.train(tmp_path, '--resume') == 0


def test_names_outside_windows_code_page_train_and_resume(project, tmp_path, capsys):
    data = write_coco(tmp_path / 'data', classes=('猫', 'ёж', 'sova'))
    work = tmp_path / '実験'
    where = dict(config=config_with(tmp_path, "note = '猫'"), data=data)
    own_names = 'default_hooks.checkpoint.filename_tmpl=save_{}.pth'  # Found through the pointer.
    with mock.patch.object(io, 'text_encoding', lambda name, *_: name or 'cp1252'):
        assert project.train(work, '--epochs', 1, own_names, **where) == 0
        assert project.train(work, '--epochs', 2, '--resume', own_names, **where) == 0
    assert 'Traceback' not in capsys.readouterr().err
    assert Mishap.seen[0][0] == 5
    assert all('猫' in log.read_text('utf-8') for log in work.glob('*/*.log'))


def test_a_model_that_fine_tuning_made_worse_says_so(project, tmp_path):
    def scoring(*values):
        scores = [{'bbox_mAP': value, 'bbox_AP/cat': value} for value in values]
        return mock.patch(
            'retina_plugin.evaluation.metric.RetinaMetric.compute_metrics', side_effect=scores
        )

    settings = dict(data=project.data, epochs=1)
    first = rp.train(project.config, work_dir=tmp_path / 'first', **settings)
    settings.update(load_from=first.model, work_dir=tmp_path / 'second')
    with scoring(0.4, 0.25):
        worse = rp.train(project.config, **settings)
    assert 'worse than the one it began from: its AP is 25.0, and that one has 40.0' in str(worse)
    with scoring(0.4, 0.45):
        assert 'worse' not in str(rp.train(project.config, **settings)).replace(str(tmp_path), '')


def test_copies_that_are_left_out_are_counted_beside_the_score(project, tmp_path):
    data = write_coco(tmp_path / 'data', dict(train=7, val=5))
    shutil.copy(data / 'train/train1.png', data / 'val/val1.png')
    run = rp.train(project.config, data=data, work_dir=tmp_path / 'work', epochs=1)
    score, note = str(run).splitlines()[:2]
    assert score.startswith('Best weights') and note.startswith('Left 1 image out of validation')


def test_new_classes_do_not_count_against_either_model():
    start = {'coco/bbox_mAP': 0.2, 'coco/bbox_AP/cat': 0.4, 'coco/bbox_AP/fox': 0.0}
    best = {'coco/bbox_mAP': 0.6, 'coco/bbox_AP/cat': 0.3, 'coco/bbox_AP/fox': 0.9}
    assert compare(best, start, ['cat']).is_worse
    assert not compare(best, start, ['cat', 'fox']).is_worse


@pytest.mark.parametrize('flags', [(), ('--tile', 64)])
def test_data_keeps_the_metric_that_the_users_config_names(project, tmp_path, flags):
    metric = "dict(_delete_=True, type='CocoMetric', ann_file='gone.json', metric=['bbox', 'segm'])"
    config = config_with(tmp_path, f'val_evaluator = {metric}\ntest_evaluator = val_evaluator')
    work = tmp_path / 'work'
    assert project.train(work, *flags, config=config) == 0
    assert project.test(tmp_path / 'test', work / 'model.pth', config=config) == 0
    for folder in (work, tmp_path / 'test'):
        scores = json.loads((folder / 'metrics.json').read_text())
        for name in ('bbox_mAP', 'bbox_mAP_50'):
            assert scores[f'coco/{name}'] == round(scores[f'retina/{name}'], 3)
    assert read(work / 'model.pth')['metrics']['coco/bbox_mAP_50'] > 0
    assert read(work / 'model.pth')['thresholds']
