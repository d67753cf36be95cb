"""Resident memory over a long multi-scale run of a tiny model, with saves and validations."""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

import psutil
from mmdet.registry import HOOKS
from mmengine.hooks import Hook

from retina_plugin.commands.cli import main as retina

mebibytes: list[float] = []
shapes: set[tuple[int, ...]] = set()


@HOOKS.register_module()
class MemoryProbe(Hook):
    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any, outputs: Any) -> None:
        mebibytes.append(psutil.Process().memory_info().rss / 2**20)
        shapes.update(tuple(image.shape) for image in data_batch['inputs'])


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--epochs', type=int, default=20, help='of 100 steps each')
    args = parser.parse_args()
    options = ['train_dataloader.num_batch_per_epoch=100', 'train_cfg.val_interval=2']
    options += ['default_hooks.probe.type=MemoryProbe', 'log_level=ERROR']
    with tempfile.TemporaryDirectory() as work:
        config = str(Path(__file__).with_name('tiny_config.py'))
        flags = ['--data', 'demo', '--epochs', str(args.epochs), '--work-dir', work]
        assert retina(['train', config, *flags, '--cfg-options', *options]) == 0
    print(f'{len(mebibytes)} steps, {len(shapes)} image sizes. Median resident MiB:')
    for start in range(0, len(mebibytes), 200):
        window = mebibytes[start : start + 200]
        print(f'  steps {start + 1:5}-{start + len(window):<5} {statistics.median(window):7.1f}')
