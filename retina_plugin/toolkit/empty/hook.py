"""Training on empty images as background, and choosing thresholds with some that are held out."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from mmdet.registry import HOOKS
from mmengine.optim import BaseOptimWrapper
from mmengine.runner import Runner
from torch.utils.data import Subset

from retina_plugin.config.input import input_of
from retina_plugin.config.lookup import datasets_of, dicts_in, type_name, unshared
from retina_plugin.data.labels.copies import mask_of
from retina_plugin.data.labels.records import Split, plain_split
from retina_plugin.data.labels.seen import Seen
from retina_plugin.data.samples.tiled import TiledDataset
from retina_plugin.data.samples.unseen import images_of
from retina_plugin.engine.data_checks import classes_of
from retina_plugin.engine.extension import RunExtension
from retina_plugin.engine.hooks.buffers import share_buffers
from retina_plugin.engine.loops import ResumableEpochLoop, ResumableIterLoop
from retina_plugin.engine.seeded_batches import derive_seed
from retina_plugin.errors import UserError
from retina_plugin.evaluation.false_alarms import FalseAlarms
from retina_plugin.evaluation.metric import retina_metrics
from retina_plugin.runtime.tiles import tile_windows
from retina_plugin.toolkit.empty.folders import (
    content_keys,
    copies_in,
    read_empty,
    split_empty,
    without_labelled,
)
from retina_plugin.toolkit.empty.hard_places import HARD_PLACES, HardPlaces
from retina_plugin.toolkit.empty.looking import look_at
from retina_plugin.toolkit.empty.samples import EmptyDataset, Pick, Views, boxed_behind

_POOL = 2000  # Images that are opened: this many, or the next number for each labelled one.
_POOL_A_SAMPLE = 5
_HELD = 100  # Views that are held out: this many, or as many as validation has.
_MOST_DRAWS = 2  # Of a view in an epoch, on average, so that a few don't fill every batch.
_MOST_REPEATS = 20  # So that one box in a few held-out images doesn't decide a threshold.
_MOST_STRETCHES = 50  # Surveys in a run that has no epochs.
# What makes stock's transforms let a sample with no box through.
_KEEP_EMPTY = dict(
    RandomCrop=dict(allow_negative_crop=True), FilterAnnotations=dict(keep_empty=False)
)


@HOOKS.register_module()
class EmptyImagesHook(RunExtension):
    """Adds empty images to the labelled batches, so the steps and the schedule stay as they were.

    Before each epoch the model surveys some, and those that it gets wrong are drawn most often,
    cropped to the false alarm. A step itself reads nothing back from the device.

    Args:
        folders: They hold images that show none of the classes.
        share: Empty samples that are trained on, for each labelled one.
        survey: Empty images that are surveyed in an epoch, for each labelled sample.
        footage: Empty frames for each one like validation's, in the use that thresholds are for.
        most: How many images to use. By default 2,000, or 5 for each labelled sample.

    Raises:
        UserError: The folders can't be read, or the config has no place for empty images.
    """

    priority = 'HIGHEST'  # EMA's weights are still in, and no hook has read the metrics.
    flag = '--empty'
    changes_scores = True

    def __init__(
        self,
        folders: Sequence[str],
        share: float = 0.5,
        survey: float = 0.25,
        footage: float = 9,
        most: int | None = None,
    ) -> None:
        numbers = share, survey, footage, 1 if most is None else most - 1
        if not all(
            isinstance(number, int | float) and 0 <= number < math.inf for number in numbers
        ):
            raise UserError('EmptyImagesHook takes no number under 0, and `most` from 1 up.')
        self.folders = [folders] if isinstance(folders, str) else list(folders)
        self.share = share
        self.survey = survey
        self.footage = footage
        self.most = most
        self.trained = plain_split([], [])
        self.held = plain_split([], [])

    def before_run(self, runner: Runner) -> None:
        if not isinstance(runner.optim_wrapper, BaseOptimWrapper):  # It only scores.
            return
        loop = runner.train_loop
        cfg = runner.cfg
        _require_room(runner)
        self._tile = input_of(cfg).tile
        self._classes = classes_of(loop.dataloader.dataset)
        self._choose_images(runner)
        to_train = unshared(datasets_of(cfg, 'train')[0]['pipeline'])
        for step in dicts_in(to_train):
            step.update(_KEEP_EMPTY.get(type_name(step), {}))
        to_score = datasets_of(cfg, 'val', 'test')[0]['pipeline']
        windows = self._windows(self.trained)
        views = Views(self._dataset(self.trained, to_train, False), windows)
        self._surveyed = Views(self._dataset(self.trained, to_score, True), windows)
        held = self._dataset(self.held, to_score, True)
        self._held = TiledDataset(held, self._tile) if self._tile else held
        content = content_keys(self.trained).tobytes() + self.trained.images.size.tobytes()
        self.places = HardPlaces(len(views), hashlib.sha256(content).hexdigest())

        self._period = steps = len(loop.dataloader)
        if isinstance(loop, ResumableIterLoop):
            loop.batches.stretch = self._period = max(steps, loop.max_iters // _MOST_STRETCHES)
        batch = cfg.train_dataloader.get('batch_size', 1)
        self._rate = min(self.share * batch, _MOST_DRAWS * len(views) / steps / runner.world_size)
        self._count = math.ceil(self.survey * self._period * batch * runner.world_size)
        self._seed = runner.seed
        self._rank = runner.rank
        loop.batches.extra = self._picks
        loop.dataloader.dataset.read_extra_from(views)
        runner.logger.info(
            f'Training on {len(self.trained):,} empty images too, {self._rate:.2g} a step, and '
            f'holding out {len(self.held):,} to choose the thresholds with.'
        )

    def _choose_images(self, runner: Runner) -> None:
        labelled = runner.train_dataloader.dataset
        val = runner.val_dataloader.dataset if runner.val_loop else None
        most = self.most or max(_POOL, _POOL_A_SAMPLE * len(labelled))
        empty, unread = read_empty(self.folders, most)
        # Training and validation usually have the same data behind them.
        boxed = {
            tuple(split.images.path): split
            for dataset in (labelled, val)
            for split in boxed_behind(dataset)
        }
        empty, clashes = without_labelled(empty, boxed.values())
        for sentence in unread + clashes:
            runner.logger.warning(sentence)
        self.trained = empty
        if not hasattr(val, 'get_data_info'):
            return
        scored = images_of(val)
        backgrounds = mask_of(copies_in(empty, scored)[:, 0], empty)  # Validation's own.
        empty = self.trained = empty.keep_images(~backgrounds)
        if len(empty) and retina_metrics(runner.val_evaluator):
            costs = np.array([len(windows) for windows in self._windows(empty)])
            usual = sum(len(windows) for windows in self._windows(scored))
            before = getattr(runner, 'seen', Seen()).trained(empty)
            self.trained, self.held = split_empty(empty, before, costs, max(_HELD, usual))
        if not len(self.trained):
            raise UserError(
                'Every image given as --empty is one that the model is validated on, so none is '
                'left to train on. Add others.'
            )

    def _windows(self, split: Split) -> list[list[Any]]:
        if not self._tile:
            return [[None]] * len(split)
        sizes = split.images.size.tolist()
        return [tile_windows(width, height, self._tile).tolist() for width, height in sizes]

    def _dataset(self, records: Split, pipeline: Any, test_mode: bool) -> EmptyDataset:
        metainfo = dict(classes=self._classes)
        return EmptyDataset(
            records=records, pipeline=pipeline, test_mode=test_mode, metainfo=metainfo
        )

    def pictures(self) -> Iterator[tuple[Split, np.ndarray]]:
        yield self.trained, np.ones(len(self.trained))
        yield self.held, np.zeros(len(self.held))

    def marks(self) -> list[bytes]:
        footage = repr(self.footage).encode()
        return [footage + sketch.tobytes() for sketch in self.held.fingerprints['sketch']]

    def _picks(self, step: int) -> list[Pick]:
        count = int((step + 1) * self._rate) - int(step * self._rate)
        rng = np.random.default_rng(derive_seed(self._seed, self._rank, step, 2))
        return self.places.draw(count, rng)

    def before_train(self, runner: Runner) -> None:
        self.places.take_up(runner.message_hub.get_info(HARD_PLACES))

    def before_train_epoch(self, runner: Runner) -> None:
        places = self.places
        now = runner.iter // self._period
        if now == places.round:  # The run was resumed after this survey.
            return
        places.round = now
        if self._count and (runner.iter or runner.cfg.get('load_from')):
            share_buffers(runner)  # As they would be in a resumed run.
            due = places.due(self._count, np.random.default_rng([self._seed, now]))
            views: Any = Subset(self._surveyed, list(map(Pick, due)))  # type: ignore[arg-type]
            views.metainfo = dict(classes=self._classes)
            places.note(dict(zip(due, look_at(runner, views), strict=True)))
        runner.message_hub.update_info(HARD_PLACES, places.state())

    before_stretch = before_train_epoch

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        if not len(self.held):
            return
        found = look_at(runner, self._held)
        for metric in retina_metrics(runner.val_evaluator):
            alone = metric.evaluation
            if alone is None:  # As on every rank but the first.
                continue
            repeats = min(math.ceil(self.footage * len(alone.results) / len(found)), _MOST_REPEATS)
            metric.evaluation = both = replace(alone, empty=found, empty_repeats=repeats)
            alarms = FalseAlarms.among(both.classes, found, both.thresholds, both.same_object)
            tuned = 'best_threshold' if metric.report_dir else 'threshold'
            figures = {f'{tuned}/{name}': value for name, value in both.thresholds.items()}
            figures |= alarms.metrics()
            metrics.update({f'{metric.prefix}/{key}': value for key, value in figures.items()})


def _require_room(runner: Runner) -> None:
    cfg = runner.cfg
    if not isinstance(runner.train_loop, ResumableEpochLoop | ResumableIterLoop):
        raise UserError("--empty needs runner_type='RetinaRunner' and one of stock's usual loops.")
    if not datasets_of(cfg, 'val', 'test'):
        raise UserError('--empty needs a val_dataloader, to know how the model is shown an image.')
    for wrapper in dicts_in(cfg.train_dataloader.dataset):
        if {'dataset', 'pipeline'} <= wrapper.keys():
            raise UserError(f'--empty cannot go through the pipeline of {type_name(wrapper)}.')
    if cfg.model.get('bbox_head', {}).get('ignore_background_above') is not None:
        raise UserError('--missing-labels would ignore the false alarms that --empty trains on.')
