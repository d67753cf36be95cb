"""Time a whole training run on real images, beside its bare step.

It takes the arguments of tools/train.py. The bare step is the run's own model and optimiser, on
batches of the run that are already in memory. Starting Python is not counted.
"""

import itertools
import sys
import time

from mmengine.hooks import Hook

from retina_plugin.benchmarking.costs import seconds
from retina_plugin.commands.cli import parse
from retina_plugin.commands.records.train import Train
from retina_plugin.commands.train import build_config
from retina_plugin.engine.running import running

BARE_STEPS = 30


class Stopwatch(Hook):
    """Counts the images, and the time spent inside epochs."""

    priority = 'HIGHEST'
    images, spent = 0, 0.0

    def before_train_epoch(self, runner):
        self.start = time.perf_counter()

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.images += len(data_batch['inputs'])

    def after_train_epoch(self, runner):
        seconds(lambda: None)  # Waits for a GPU.
        self.spent += time.perf_counter() - self.start


def main():
    start, watch = time.perf_counter(), Stopwatch()
    with running(build_config(parse(Train, sys.argv[1:]))) as runner:
        runner.register_hook(watch)
        runner.train()
        whole = time.perf_counter() - start
        batches = list(itertools.islice(runner.train_dataloader, BARE_STEPS))

        def bare_steps():
            for batch in batches:
                runner.model.train().train_step(batch, runner.optim_wrapper)

        bare = sum(len(batch['inputs']) for batch in batches) / seconds(bare_steps)
    print('\n| work | images a second | against the bare step |\n|---|---|---|')
    for name, pace in (
        ('The bare step', bare),
        ('Epochs, with loading, hooks and logging', watch.images / watch.spent),
        ('The whole run, with setting up, validating and saving', watch.images / whole),
    ):
        print(f'| {name} | {pace:.1f} | {pace / bare:.0%} |')


if __name__ == '__main__':
    main()
