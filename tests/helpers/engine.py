"""A run small enough to repeat many times, ways to disturb it, and processes to run it in."""

import json
import multiprocessing
import os
import signal
import socket
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from PIL import Image

from retina_plugin.commands.cli import main

CLASSES = ('cat', 'dog', 'owl')
STEPS = 4  # An epoch: 7 images, 2 a batch.
BY_STEP = (
    'train_cfg._delete_=True',
    'train_cfg.type=IterBasedTrainLoop',
    'train_cfg.max_iters=7',
    'train_cfg.val_interval=100',
    'train_dataloader.sampler.type=InfiniteSampler',
    'log_processor.by_epoch=False',
)

NETWORK = """
model = dict(
    backbone=dict(depth=18, base_channels=4, init_cfg=None, frozen_stages=-1),
    neck=dict(in_channels=[4, 8, 16, 32], out_channels=8),
    bbox_head=dict(in_channels=8, feat_channels=8, stacked_convs=1),
    test_cfg=dict(score_thr=0.0, nms_pre=50, max_per_img=30),
)
load, labels = dict(type='LoadImageFromFile'), dict(type='LoadAnnotations', with_bbox=True)
pack = dict(type='PackDetInputs')
train_steps = [load, labels, dict(type='RandomResize', scale=[(48, 48), (64, 64)], keep_ratio=True),
               dict(type='RandomFlip', prob=0.5), pack]
test_steps = [load, dict(type='Resize', scale=(64, 64), keep_ratio=True), labels, pack]
alone = dict(num_workers=0, persistent_workers=False)
train_dataloader = dict(dataset=dict(pipeline=train_steps), **alone)
val_dataloader = dict(dataset=dict(pipeline=test_steps), **alone)
test_dataloader = dict(dataset=dict(pipeline=test_steps), **alone)
randomness = dict(seed=3)
"""
OURS = f"""
_base_ = 'retina_plugin::_base_/runtime.py'
{NETWORK}
model['backbone'].update(type='FoldedResNet')
model['bbox_head'].update(type='PriorRetinaHead', loss_cls=dict(type='CutoffFocalLoss'))
model.update(train_cfg=dict(assigner=dict(type='IgnoreStateAssigner')))
optim_wrapper = dict(optimizer=dict(_delete_=True, type='AdamW', lr=0.01))
param_scheduler = [dict(type='CosineAnnealingLR', end=3, convert_to_iter_based=True)]
train_cfg = dict(max_epochs=3, val_interval=3)
default_hooks = dict(curves=None)
custom_hooks = [dict(type='EMAHook', momentum=0.2), dict(type='Mishap')]
"""
STOCK = f"_base_ = 'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py'\n{NETWORK}"


def write_coco(folder, counts=None, classes=CLASSES):
    """96 x 96 images with one coloured square each, but none in the second of each split."""
    rng = np.random.default_rng(0)
    (folder / 'annotations').mkdir(parents=True)
    for split, count in (counts or dict(train=7, val=5, test=3)).items():
        (folder / split).mkdir()
        images, boxes = [], []
        for index in range(count):
            pixels = rng.integers(0, 80, (96, 96, 3), dtype=np.uint8)
            x, y, side = (int(n) for n in rng.integers((0, 0, 44), (30, 30, 60)))
            if index != 1:
                label = len(boxes) % 3
                pixels[y : y + side, x : x + side, label] = 255
                box = dict(bbox=[x, y, side, side], area=side * side, iscrowd=0)
                boxes.append(dict(id=index + 1, image_id=index, category_id=label + 1, **box))
            Image.fromarray(pixels).save(folder / split / f'{split}{index}.png')
            images.append(dict(id=index, file_name=f'{split}{index}.png', width=96, height=96))
        categories = [dict(id=label + 1, name=name) for label, name in enumerate(classes)]
        content = dict(images=images, annotations=boxes, categories=categories)
        (folder / 'annotations' / f'instances_{split}.json').write_text(json.dumps(content))
    return folder


class Project:
    """Two configs and a data set, and the commands that use them."""

    def __init__(self, folder):
        self.data = write_coco(folder / 'data')
        self.config, self.stock_config = folder / 'ours.py', folder / 'stock.py'
        self.config.write_text(OURS)
        self.stock_config.write_text(STOCK)

    def argv(self, command, work, *extra, config=None, data=None):
        """Words with an equals sign are --cfg-options. `data=False` leaves --data out."""
        words = [str(word) for word in extra]
        options = [word for word in words if '=' in word]
        argv = [command, str(config or self.config), *(w for w in words if w not in options)]
        argv += ['--work-dir', str(work)]
        argv += [] if data is False else ['--data', str(data or self.data)]
        return argv + ['--cfg-options', *options] * bool(options)

    def train(self, work, *extra, **where):
        return main(self.argv('train', work, *extra, **where))

    def test(self, work, checkpoint, *extra, **where):
        return main(self.argv('test', work, checkpoint, *extra, **where))


def mishap(what, step, rank=0):
    """The options that have `Mishap` strike."""
    settings = dict(what=what, step=step, rank=rank)
    return [f'custom_hooks.1.{key}={value}' for key, value in settings.items()]


@HOOKS.register_module(force=True)
class Mishap(Hook):
    """Makes something go wrong at one step of one rank, and records what each step saw."""

    seen = []  # (step, learning rate, image names)
    runner = None

    def __init__(self, what=None, step=None, rank=0):
        self.what, self.step, self.rank = what, step, rank

    def before_run(self, runner):
        Mishap.seen, Mishap.runner = [], runner
        # A resumed run keeps the options that set a mishap off, and must not meet it again.
        work = Path(runner.work_dir)
        armed = work.with_name(f'.{work.name}-{self.what}-{self.step}-{runner.rank}')
        if getattr(runner, 'resumed_from', None) and armed.exists():
            self.what = self.step = None
        elif self.what:
            armed.touch()

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        names = [Path(sample.img_path).name for sample in data_batch['data_samples']]
        Mishap.seen.append((runner.iter + 1, runner.optim_wrapper.get_lr()['lr'][0], names))
        if (runner.iter + 1, runner.rank) != (self.step, self.rank):
            return
        if self.what == 'bad_pixels':
            data_batch['inputs'] = [image * torch.nan for image in data_batch['inputs']]
        elif self.what == 'group_SIGTERM':
            os.killpg(0, signal.SIGTERM)
        elif self.what.startswith('SIG'):
            signal.raise_signal(getattr(signal, self.what))

    def before_val_iter(self, runner, batch_idx, data_batch=None):
        if self.what == 'val_SIGTERM' and runner.iter == self.step:
            signal.raise_signal(signal.SIGTERM)


def average_precisions(metrics):
    return {key: value for key, value in metrics.items() if key.startswith('coco/bbox_')}


def read(path):
    return torch.load(path, weights_only=True)


def assert_same_state(first, second):
    """Bit for bit: weights, averaged weights and the optimiser's moments."""
    first, second = read(first), read(second)
    for key in ('state_dict', 'ema_state_dict'):
        torch.testing.assert_close(first[key], second[key], rtol=0, atol=0)
    torch.testing.assert_close(
        first['optimizer']['state'], second['optimizer']['state'], rtol=0, atol=0
    )


def _child(target, args, env, log):
    os.setsid()
    os.environ.update(env)
    torch.set_num_threads(1)
    with open(log, 'w') as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.exit(target(*args))


def start(target, args, log, env=None):
    """Run on the CPU in a process forked from a server that has paid for the imports."""
    context = multiprocessing.get_context('forkserver')
    context.set_forkserver_preload(['retina_plugin.commands.train', 'torch._dynamo'])
    process = context.Process(target=_child, args=(target, args, env or {}, log))
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=''):
        process.start()
    return process


def finish(process):
    """Its exit status. One that hangs is killed, and fails the test."""
    process.join(300)
    if process.exitcode is None:
        process.kill()
        raise AssertionError('The process hung.')
    return process.exitcode


def run_ranks(argv, logs, names=('RANK', 'WORLD_SIZE', 'LOCAL_RANK'), target=main, **env):
    """Run a command as two ranks on loopback. Gives each one's status and output."""
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        port = probe.getsockname()[1]
    env = {'MASTER_PORT': str(port), 'GLOO_SOCKET_IFNAME': socket.if_indextoname(1), **env}
    if 'SLURM_NODELIST' not in env:
        env['MASTER_ADDR'] = '127.0.0.1'
    paths = [logs / f'rank{rank}.txt' for rank in range(2)]
    processes = [
        start(target, (argv,), path, {**env, **dict(zip(names, (str(rank), '2', str(rank))))})
        for rank, path in enumerate(paths)
    ]
    return [finish(process) for process in processes], [path.read_text() for path in paths]


def train_and_die_at(argv, call):
    """Train, and take a SIGKILL just before the `call`-th sync, rename or delete."""
    calls = 0

    def fatal(real):
        def wrapper(*args, **kwargs):
            nonlocal calls
            calls += bool(Mishap.seen)  # Set-up makes such calls too.
            if calls == call:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*args, **kwargs)

        return wrapper

    for name in ('fsync', 'replace', 'unlink'):
        setattr(os, name, fatal(getattr(os, name)))
    return main(argv)
