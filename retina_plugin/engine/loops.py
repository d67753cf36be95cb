"""MMEngine's two training loops, made to carry on exactly from any step."""

from typing import Any

import torch
from mmdet.registry import LOOPS
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from torch import nn
from torch.utils.data import DataLoader

from retina_plugin.compat.training import current_val_interval, has_seed_for_each_rank, move_to
from retina_plugin.data.samples.transport import SlotLoader
from retina_plugin.engine.seeded_batches import SeededBatches, SeededDataset, derive_seed, seed_host
from retina_plugin.errors import UserError


def _build_loader(runner: Runner, loader: Any, endless: bool) -> tuple[DataLoader, SeededBatches]:
    own_order = has_seed_for_each_rank(runner)
    stock = runner.build_dataloader(loader, seed=runner.seed, diff_rank_seed=own_order)
    if not len(stock):
        raise UserError(
            'There is not one whole batch to train on. Check that the class names in the config '
            'are those in the data, or let --data PATH set them.'
        )
    batches = SeededBatches(stock.batch_sampler, runner.seed, runner.rank, endless)
    return SlotLoader.like(stock, SeededDataset(stock.dataset), batch_sampler=batches), batches


def _seed_step(runner: Runner) -> None:
    """Seed what the model itself draws: dropout, anchor sampling and batch augmentation."""
    seed = derive_seed(runner.seed, runner.rank, runner.iter, 1)
    seed_host(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def _validate_if_due(loop: Any, done: int, total: int) -> None:
    due = done >= loop.val_begin and (done % current_val_interval(loop) == 0 or done >= total)
    if due and loop.runner.val_loop is not None:
        loop.runner.val_loop.run()


@LOOPS.register_module()
class ResumableEpochLoop(EpochBasedTrainLoop):
    """`EpochBasedTrainLoop` that can resume in the middle of an epoch."""

    def __init__(self, runner: Runner, dataloader: Any, *args: Any, **kwargs: Any) -> None:
        loader, self.batches = _build_loader(runner, dataloader, endless=False)
        super().__init__(runner, loader, *args, **kwargs)

    def run(self) -> nn.Module:
        self.runner.call_hook('before_train')
        # A checkpoint is saved before its validation, which may therefore never have ended.
        if self.iter and self.iter == self.epoch * len(self.dataloader):
            _validate_if_due(self, self.epoch, self.max_epochs)
        while self.epoch < self.max_epochs and not self.stop_training:
            self.run_epoch()
            _validate_if_due(self, self.epoch, self.max_epochs)
        self.runner.call_hook('after_train')
        return self.runner.model

    def run_epoch(self) -> None:
        self.runner.call_hook('before_train_epoch')
        self.runner.model.train()
        self.batches.first_step = self.epoch * len(self.dataloader)
        self.batches.skip = max(0, self.iter - self.batches.first_step)
        for index, batch in enumerate(self.dataloader, self.batches.skip):
            _seed_step(self.runner)
            self.run_iter(index, batch)
        # Some batch samplers miscount by one, and a run's position is worked out from the step.
        move_to(self, step=self.batches.first_step + len(self.dataloader))
        self.runner.call_hook('after_train_epoch')
        move_to(self, epoch=self.epoch + 1)


@LOOPS.register_module()
class ResumableIterLoop(IterBasedTrainLoop):
    """`IterBasedTrainLoop` that resumes without reading the images it has already seen."""

    def __init__(self, runner: Runner, dataloader: Any, *args: Any, **kwargs: Any) -> None:
        loader, self.batches = _build_loader(runner, dataloader, endless=True)
        # The stock constructor starts to read its loader, before the step to start at is known.
        super().__init__(runner, DataLoader(loader.dataset), *args, **kwargs)
        self.dataloader = loader

    def run(self) -> nn.Module:
        self.runner.call_hook('before_train')
        self.runner.call_hook('before_train_epoch')
        if self.iter:
            _validate_if_due(self, self.iter, self.max_iters)
        self.batches.skip = self.iter
        batches = iter(self.dataloader)
        while self.iter < self.max_iters and not self.stop_training:
            batch = next(batches, None)
            if batch is None:  # It stands in for the end of an epoch.
                self.runner.call_hook('before_stretch')
                batches = iter(self.dataloader)
                batch = next(batches)
            self.runner.model.train()
            _seed_step(self.runner)
            self.run_iter(batch)
            _validate_if_due(self, self.iter, self.max_iters)
        self.runner.call_hook('after_train_epoch')
        self.runner.call_hook('after_train')
        return self.runner.model
