"""Hooks that time one part of a real training command, and print the figure for speed.py."""

import contextlib
import itertools
import statistics
import sys
import time
from unittest import mock

import psutil
import torch
from mmdet.registry import HOOKS, MODELS
from mmengine.hooks import Hook
from mmengine.model import BaseModule

MARK = 'benchmark figure:'


def cpu_seconds():
    """The CPU time so far of this process and its children, such as a loader's workers."""
    own = psutil.Process()
    total = 0.0
    for process in [own, *own.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def wall_seconds():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.time()


class Stopwatch(Hook):
    priority = 'HIGHEST'

    def __init__(self, cpu_time):
        self.cpu_time = cpu_time
        self.clock = cpu_seconds if cpu_time else wall_seconds

    def report(self, figure):
        print(f'\n{MARK} {figure}', flush=True)
        sys.stdin.read()  # This waits for speed.py, which ends the command with its workers.
        raise SystemExit


@HOOKS.register_module()
class TimeToFirstStep(Stopwatch):
    """Seconds from `started`, the moment of the command, until the first batch is in hand."""

    def __init__(self, cpu_time, started):
        super().__init__(cpu_time)
        self.started = 0.0 if cpu_time else started

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.report(self.clock() - self.started)


@HOOKS.register_module()
class TimeEpoch(Stopwatch):
    """Seconds for the first epoch and its validation."""

    def before_train_epoch(self, runner):
        self.started = self.clock()

    def after_val_epoch(self, runner, metrics=None):
        self.report(self.clock() - self.started)


@HOOKS.register_module()
class TimeLoader(Stopwatch):
    """Images for each second of CPU time, the workers' and the main process's together."""

    def __init__(self, cpu_time, batches):
        super().__init__(cpu_time)
        self.batches = batches

    def before_train_epoch(self, runner):
        loader = iter(runner.train_dataloader)
        for _ in itertools.islice(loader, self.batches // 10):  # The workers start.
            pass
        started = cpu_seconds()
        images = sum(len(batch['data_samples']) for batch in itertools.islice(loader, self.batches))
        self.report(images / (cpu_seconds() - started))


@MODELS.register_module()
class NoiseBackbone(BaseModule):
    """Gives noise in the sizes and layout of a ResNet's four maps, in next to no time."""

    def __init__(self, channels):
        super().__init__()
        self.channels = channels

    def forward(self, images):
        batch, _, height, width = images.shape
        sizes = [(-(-height // stride), -(-width // stride)) for stride in (4, 8, 16, 32)]
        layout = torch.contiguous_format if images.is_contiguous() else torch.channels_last
        shapes = [(batch, self.channels, *size) for size in sizes]
        maps = [torch.empty(shape, device=images.device, memory_format=layout) for shape in shapes]
        return [level.normal_() for level in maps]


@HOOKS.register_module()
class TimeValidation(Stopwatch):
    """Seconds for a validation and its scoring, less the time of the convolutions."""

    CANDIDATES = 2000  # An image's scores over the threshold, which are decoded and go into NMS.

    def before_train_epoch(self, runner):
        self.draw_weights(runner.model)
        self.convolving = 0.0
        self.conv2d = torch.nn.functional.conv2d
        loop = runner.val_loop
        with mock.patch('torch.nn.functional.conv2d', self.timed_conv2d):
            loop.run()

    def before_val_epoch(self, runner):
        # By now the search for copies has ended. It is made once a run, during the first epoch.
        self.started = self.clock()

    def after_val_epoch(self, runner, metrics=None):
        self.report(self.clock() - self.started - self.convolving)

    def timed_conv2d(self, *args, **kwargs):
        clock = time.process_time if self.cpu_time else wall_seconds
        started = clock()
        output = self.conv2d(*args, **kwargs)
        self.convolving += clock() - started
        return output

    @torch.no_grad()
    def draw_weights(self, model):
        """Give every contender the same weights, with which each image has detections."""
        torch.manual_seed(0)
        for _, weight in sorted(model.named_parameters()):
            if weight.dim() == 4:
                weight.copy_(torch.randn(weight.shape) / weight[0].numel() ** 0.5)
            else:
                weight.zero_()
        head = model.bbox_head
        head.retina_reg.weight.mul_(0.2)
        image = head.retina_cls.weight.new_zeros(1, 3, 800, 1088)
        cutoffs = []
        for _ in range(3):
            logits, _ = model.eval()(image, mode='tensor')
            flat = torch.cat([level.flatten() for level in logits])
            cutoffs.append(flat.topk(self.CANDIDATES).values[-1].item())
        threshold = torch.tensor(head.test_cfg['score_thr']).logit().item()
        head.retina_cls.bias.fill_(threshold - statistics.mean(cutoffs))
