"""`rp.train` and `rp.evaluate`, as a script or a notebook uses them."""

import json
import multiprocessing
import os
import random
import shlex
import shutil
import signal
import threading

import cv2
import numpy as np
import psutil
import pytest
import torch
from helpers.engine import CLASSES, Mishap, average_precisions, read, write_coco
from mmengine import DefaultScope, MessageHub, MMLogger
from mmengine.device import get_device

import retina_plugin as rp
from retina_plugin.commands.cli import main
from retina_plugin.modelfile.finetune import recipe_for
from retina_plugin.runtime.images.input import Input


def process_state(folder):
    return dict(
        signals=[signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        children=multiprocessing.active_children(),
        threads=[t.name for t in threading.enumerate() if t.name != 'QueueFeederThread'],
        files=[file for file in psutil.Process().open_files() if str(folder) in file.path],
        named={kind: list(kind._instance_dict) for kind in (DefaultScope, MessageHub, MMLogger)},
        random=(random.getstate(), np.random.get_state()[1].tolist()),
        torch=(torch.get_rng_state().tolist(), torch.backends.cudnn.benchmark, get_device()),
        rest=(multiprocessing.get_start_method(True), cv2.getNumThreads(), sorted(os.environ)),
    )


def test_calls_repeat_with_other_classes_and_leave_nothing_behind(project, run, tmp_path):
    data = write_coco(tmp_path / 'data', classes=('van', 'bus', 'car', 'tram'))
    options = {f'train_dataloader.{key}': 1 for key in ('num_workers', 'persistent_workers')}
    options |= {'env_cfg.cudnn_benchmark': True}
    before = process_state(tmp_path)
    second = rp.train(project.config, data=data, work_dir=tmp_path, epochs=1, cfg_options=options)
    rp.evaluate(second.model, data=data, work_dir=tmp_path / 'scores')
    with pytest.raises(rp.UserError, match='has no split'):
        rp.evaluate(second.model, data=data, split='holdout')
    after = process_state(tmp_path)
    assert [name for name in before if after[name] != before[name]] == []
    assert list(rp.Detector(second.model).classes) == ['van', 'bus', 'car', 'tram']
    assert list(rp.Detector(run.model).classes) == list(CLASSES)


def test_the_summary_has_each_class_and_a_next_command_that_works(run, tmp_path, capsys):
    assert run.metrics == json.loads((run.work_dir / 'metrics.json').read_text())
    for name in CLASSES:
        assert f'AP {100 * run.metrics[f"coco/bbox_AP/{name}"]:5.1f}  {name}\n' in str(run)
    words = shlex.split(str(run).partition('Next:  retina ')[2].splitlines()[0])
    assert main([*words, '--work-dir', str(tmp_path)]) == 0
    assert 'On the test split' in capsys.readouterr().out
    assert (tmp_path / 'errors.html').exists() and (tmp_path / 'errors.csv').exists()


@pytest.mark.parametrize('name', ['model.pth', 'epoch_3.pth'])
def test_a_file_needs_no_config_to_score_as_it_did_in_training(project, run, tmp_path, name):
    scored = rp.evaluate(run.work_dir / name, data=project.data, split='val', work_dir=tmp_path)
    assert average_precisions(scored.metrics) == pytest.approx(average_precisions(run.metrics))
    assert scored.split == 'val' and scored.details.by_class.keys() == set(CLASSES)


def test_the_seed_decides_the_weights_and_load_from_starts_from_them(project, run, tmp_path):
    def weights(name, **keywords):
        where = dict(data=project.data, work_dir=tmp_path / name, epochs=1, device='cpu')
        trained = rp.train(project.config, **where, **keywords)
        return read(trained.model)['state_dict']['bbox_head.retina_reg.weight']

    assert torch.equal(weights('a', seed=0), weights('b', seed=np.int64(0)))
    assert not torch.equal(weights('c', seed=1), weights('b', seed=0, resume=True))
    kept = weights('d', load_from=run.model, cfg_options={'optim_wrapper.optimizer.lr': 0.0})
    torch.testing.assert_close(kept, read(run.model)['state_dict']['bbox_head.retina_reg.weight'])


def test_runs_with_no_seed_differ(project, tmp_path):
    settings = dict(data=project.data, epochs=1, cfg_options={'randomness.seed': None})
    runs = [rp.train(project.config, work_dir=tmp_path / name, **settings) for name in 'ab']
    assert len({read(each.model)['meta']['seed'] for each in runs}) == 2


def test_missing_labels_is_kept_on_a_resume_and_not_passed_on(project, tmp_path):
    settings = dict(data=project.data, work_dir=tmp_path)
    first = rp.train(project.config, **settings, epochs=1, missing_labels=True)
    rp.train(project.config, **settings, epochs=2, resume=True)
    head = read(tmp_path / 'epoch_2.pth')['config']['model']['bbox_head']
    assert head['ignore_background_above'] == 0.25
    assert 'ignore_background_above' not in recipe_for(first.model, Input())[0].model.bbox_head


def test_a_model_that_learned_nothing_says_so(project, tmp_path, capsys):
    options = {'model.test_cfg.score_thr': 0.999}
    rp.train(project.config, data=project.data, work_dir=tmp_path, epochs=1, cfg_options=options)
    warning = capsys.readouterr().out.partition('warning: This model learned next to nothing')[2]
    assert all(cause in warning for cause in ('only 4 steps', 'random weights', 'only 7 images'))


def test_ctrl_c_saves_and_raises_keyboard_interrupt(project, tmp_path):
    options = {'custom_hooks.1': dict(what='SIGINT', step=2)}
    with pytest.raises(KeyboardInterrupt):
        rp.train(project.config, data=project.data, work_dir=tmp_path, cfg_options=options)
    assert (tmp_path / 'epoch_1_step_2.pth').exists()


@pytest.mark.parametrize(
    ('keywords', 'message'),
    [
        (dict(epoch=2), "Did you mean 'epochs'"),
        (dict(epochs=0), '--epochs must be a whole number'),
        (dict(batch_size='4'), '--batch-size must be a whole number'),
        (dict(seed=-1), '--seed must be a whole number'),
        (dict(launcher='foo'), '--launcher must be one of'),
        (dict(cfg_options={'optim_wrapper.optimizer.type': 'Adamw'}), "Did you mean 'Adam"),
        (dict(cfg_options={'model.train_cfg.gamma': 1}), 'model.train_cfg.gamma'),
        (dict(cfg_options={'optim_wrapper.paramwise_cfg.custom_keys.neck.lr_mul': 1}), 'lr_mult'),
        (dict(data=[]), '--data must be a path'),
        (dict(device='gpu'), 'give cpu, cuda, cuda:N or mps'),
        (dict(device='cuda:99'), '--device cuda:99 cannot be used'),
        (dict(work_dir=__file__), 'test_calls.py'),
        (dict(cfg_options=['a=1']), '--cfg-options must be a dict'),
    ],
)
def test_a_mistake_raises_user_error(project, tmp_path, keywords, message):
    Mishap.seen = []
    with pytest.raises(rp.UserError, match=message):
        rp.train(project.config, **{'data': project.data, 'work_dir': tmp_path, **keywords})
    assert not Mishap.seen


def test_a_config_in_the_work_folder_and_trainings_scores_are_kept(project, tmp_path):
    config = shutil.copy(project.config, tmp_path / 'mine.py')
    (tmp_path / 'mine_test.py').write_text('notes = 1\n')
    trained = rp.train(config, data=project.data, work_dir=tmp_path, epochs=1)
    scored = rp.evaluate(trained.model, config=config, data=project.data, work_dir=tmp_path)
    assert config.read_text() == project.config.read_text()
    assert (tmp_path / 'mine_test.py').read_text() == 'notes = 1\n'
    assert 'max_epochs' in next(tmp_path.glob('*/mine.py')).read_text()
    assert json.loads((tmp_path / 'metrics.json').read_text()) == trained.metrics
    assert json.loads((tmp_path / 'test_metrics.json').read_text()) == scored.metrics


@pytest.mark.parametrize(
    ('command', 'name'),
    [
        ('test {model} --data {data} --work-dir {out}', 'metrics.json'),
        ('test {model} --data {data} --work-dir {out}', 'errors.csv'),
        ('test {model} --data {data} --work-dir {out} --out {out}/a.pkl', 'a.pkl'),
        (
            'test {model} --data {data} --work-dir {out} --cfg-options '
            'test_evaluator.outfile_prefix={out}/a',
            'a.bbox.json',
        ),
        ('analyze {model} --data {data} --out {out}', 'loss_curves.png'),
        ('benchmark {config} --no-costs --work-dir {out}', 'benchmark.md'),
    ],
)
def test_a_users_file_is_not_overwritten(project, run, tmp_path, capsys, command, name):
    (tmp_path / name).write_text('mine')
    places = dict(model=run.model, data=project.data, config=project.config, out=tmp_path)
    assert main([word.format(**places) for word in command.split()]) == 1
    assert f'{name} is in the way' in capsys.readouterr().err
    assert (tmp_path / name).read_text() == 'mine'


@pytest.mark.parametrize('wrapper', ['ConcatDataset', 'RepeatDataset', 'ClassBalancedDataset'])
def test_stock_wrappers_train_and_score(project, tmp_path, wrapper):
    config = tmp_path / 'wrapped.py'
    config.write_text(f"""
_base_ = {str(project.config)!r}
def part(split, steps):
    return dict(type='RetinaDataset', data_root={str(project.data)!r}, split=split,
                pipeline=steps, test_mode=split != 'train')
inner = part('train', _base_.train_steps)
settings = dict(ConcatDataset=dict(datasets=[inner, inner]),
                RepeatDataset=dict(dataset=inner, times=2),
                ClassBalancedDataset=dict(dataset=inner, oversample_thr=0.01))[{wrapper!r}]
model = dict(bbox_head=dict(num_classes=3))
train_dataloader = dict(dataset=dict(_delete_=True, type={wrapper!r}, **settings))
val_dataloader = test_dataloader = dict(dataset=dict(_delete_=True, type='ConcatDataset',
    datasets=[part('val', _base_.test_steps), part('test', _base_.test_steps)]))
val_evaluator = dict(prefix='val')
del part
""")
    trained = rp.train(config, work_dir=tmp_path, epochs=1)
    assert trained.metrics['step'] == (4 if wrapper == 'ClassBalancedDataset' else 7)
    scored = rp.evaluate(trained.model, config=config, work_dir=tmp_path / 'scores')
    assert scored.metrics['coco/bbox_mAP'] == pytest.approx(trained.metrics['val/bbox_mAP'])
    assert len(scored.details.results) == 8 and scored.split is None
    assert read(trained.model)['thresholds'] == pytest.approx(scored.details.thresholds)


def test_drawings_do_not_replace_the_images(project, run, tmp_path):
    with pytest.raises(rp.UserError, match='--show-dir could overwrite'):
        rp.evaluate(run.model, data=project.data, work_dir=tmp_path, show_dir=project.data / 'test')


def test_resuming_keeps_a_model_from_another_run(project, run, tmp_path, monkeypatch):
    monkeypatch.setenv('HOME', str(tmp_path))
    other = rp.train(project.config, data=project.data, work_dir='~/run', epochs=1, seed=9)
    theirs = other.model.read_bytes()
    source = shutil.copy(run.work_dir / 'epoch_2.pth', tmp_path / 'run')
    rp.train(project.config, data=project.data, work_dir=tmp_path / 'run', resume=source)
    assert [path.read_bytes() for path in tmp_path.glob('run/earlier_*/model.pth')] == [theirs]


def test_counts_are_those_of_predict(project, run, tmp_path):
    scored = rp.evaluate(run.model, data=project.data, work_dir=tmp_path)
    found = rp.Detector(run.model)(sorted((project.data / 'test').iterdir()))
    for name in CLASSES:
        counted = sum(each.counts.get(name, 0) for each in found)
        assert scored.metrics[f'coco/counted/{name}'] == counted
