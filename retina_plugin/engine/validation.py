"""Keeping a run's validation scores true: of unseen images, and compared only on the same ones."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from mmengine.dist import broadcast_object_list
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor

from retina_plugin.data.images.read_ahead import ReadAhead
from retina_plugin.data.labels.records import Split
from retina_plugin.data.labels.seen import LATE_COPY, Seen
from retina_plugin.data.samples import unseen
from retina_plugin.engine.extension import RunExtension
from retina_plugin.engine.hooks.progress import ProgressHook
from retina_plugin.engine.hooks.val_loss import ValLossHook
from retina_plugin.engine.parts import bare_model, hooks_of
from retina_plugin.modelfile import stored_config
from retina_plugin.modelfile.file import portable_config, seen_in

START = 'starting_model'  # In the message hub: the `scores` of the weights that a run began with.
_SCORING = 2  # Raise it when a release scores the same weights otherwise, so a resume scores again.


@dataclass(frozen=True)
class Provenance:
    """What a run's files say about its data.

    Attributes:
        seen: `Seen.as_text`, for this run and those before it.
        validated_on: A digest of all that a validation score depends on, besides the weights.
    """

    seen: str
    validated_on: str | None


def keep_apart(
    runner: Any, checkpoint: Mapping[str, Any] | None, scored: Any, trained: Any = None
) -> list[str]:
    """Settle the images of two loaders' configs, for a model that starts as `checkpoint`.

    Gives sentences on what was changed.
    """
    seen = Seen.of_text(seen_in(checkpoint or {}))
    val: Any = scored['dataset'] if isinstance(scored, Mapping) else {}
    if trained is None:
        return unseen.for_scoring(val, seen)
    for hook in hooks_of(runner, RunExtension):
        seen = hook.widen_seen(runner, seen)
    runner.seen = seen
    train: Any = trained['dataset'] if isinstance(trained, Mapping) else {}
    keeps_its_split = seen.by_name and runner.resumed_from
    runner.pictures = PicturesHook(runner, {} if keeps_its_split else val)
    runner.register_hook(runner.pictures)
    if keeps_its_split:
        return unseen.for_scoring(train, seen) + unseen.for_scoring(val, seen)
    return unseen.for_training(train, val, seen)


class PicturesHook(Hook):
    """Has a run's images read while it trains, for the record that its files hold.

    Only the first rank reads them. Its first file or validation waits for what is left. A copy
    that turns up only then has been trained on, so it leaves the validation images.

    Args:
        val: The validation dataset's config, as `unseen.for_training` settles it.
    """

    priority = 'HIGHEST'

    def __init__(self, runner: Any, val: Any) -> None:
        self._runner = runner
        self._val = val
        self._val_loop = runner._val_loop  # Its config, as it is not built yet.
        self._ahead: ReadAhead | None = None
        self._is_settled = False

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        if self._ahead is None and runner.rank == 0:
            splits = [split for split, _ in self._trained] + self._scored
            self._ahead = ReadAhead([file for split in splits for file in split.files()])

    def before_val(self, runner: Runner) -> None:
        self.settle()

    def release(self) -> None:
        """End the reading in the background."""
        if self._ahead is not None:
            self._ahead.finish()

    def settle(self) -> None:
        """Take late copies out of the validation loop. All ranks must call it."""
        if self._is_settled or not self._val:
            return
        self._is_settled = True
        runner = self._runner
        shared: list[list[str]] = [[]]
        if runner.rank == 0:
            provenance(runner)  # The record lists the copies too, so it is made before they go.
            shared = [self._late_copies]
        broadcast_object_list(shared)
        if not shared[0]:
            return
        note = unseen.without_late_copies(self._val, shared[0])
        runner.val_loop.dataloader = runner.build_val_loop(self._val_loop).dataloader
        runner.message_hub.pop_info(START)  # Those scores were of other images.
        runner.logger.info(note)
        runner.notes = [*runner.notes, note]

    @property
    def is_quick(self) -> bool:
        return all(split.is_small for split, _ in self._trained)

    @cached_property
    def provenance(self) -> Provenance:
        late = set(self._late_copies)
        scored = [
            (split, LATE_COPY * np.array([path in late for path in split.images.path], int))
            for split in self._scored
        ]
        seen = getattr(self._runner, 'seen', Seen()).joined(Seen.of([*self._trained, *scored]))
        return Provenance(seen.as_text(), _digest(self._runner, late))

    @cached_property
    def _trained(self) -> list[tuple[Split, np.ndarray]]:
        parts = list(unseen.pictures_in(self._runner.train_dataloader.dataset))
        for hook in hooks_of(self._runner, RunExtension):
            parts += hook.pictures()
        return parts

    @cached_property
    def _scored(self) -> list[Split]:
        runner = self._runner
        dataset = runner.val_dataloader.dataset if runner.val_loop else None
        return [split for split, _ in unseen.pictures_in(dataset)]

    @cached_property
    def _late_copies(self) -> list[str]:
        self.release()
        trained = [split.keep_images(shares >= 1) for split, shares in self._trained]
        return unseen.late_copies(self._val, trained)


def provenance(runner: Any) -> Provenance:
    """It is worked out once, from the built data sets. Call it only to write a file: it waits."""
    if not hasattr(runner, 'pictures'):  # Under MMEngine's own runner.
        runner.pictures = PicturesHook(runner, {})
    return runner.pictures.provenance


def validation_digest(runner: Any) -> str | None:
    """`Provenance.validated_on` as things stand, which needs only the validation images."""
    return _digest(runner, set())


def _digest(runner: Runner, left_out: set[str]) -> str | None:
    dataset = runner.val_dataloader.dataset if runner.val_loop else None
    if not hasattr(dataset, 'get_data_info') or 'model' not in runner.cfg:
        return None
    assert dataset is not None
    images = []
    for index, sketch in enumerate(unseen.images_of(dataset).fingerprints['sketch']):
        info = dataset.get_data_info(index)
        path = info.get('img_path') or ''
        if path in left_out:
            continue
        truth = [info.get(key) for key in ('instances', 'region', 'unlabelled_classes')]
        length = os.path.isfile(path) and os.path.getsize(path)
        images.append(hashlib.sha256(repr((sketch.tobytes(), length, truth)).encode()).digest())
    for hook in hooks_of(runner, RunExtension):
        images += hook.marks()
    evaluator = stored_config.plain(runner.cfg.get('val_evaluator'))
    how = _SCORING, portable_config(runner.cfg), evaluator
    return hashlib.sha256(b''.join(sorted(images)) + repr(how).encode()).hexdigest()


def forget_scores(runner: Any, checkpoint: dict[str, Any]) -> None:
    """Take the validation scores out of a checkpoint that is resumed on other data."""
    if checkpoint['meta'].get('validated_on') in (None, validation_digest(runner)):
        return
    runner.validation_changed = True
    info = checkpoint.get('message_hub', {}).get('runtime_info', {})
    for key in [key for key in info if key.startswith(('best_score', 'best_ckpt', START))]:
        del info[key]
    info.get('curves', {}).update(val=[])
    for state in checkpoint.get('param_schedulers', ()):
        if 'rule_worse' in state:  # ReduceOnPlateau's.
            state.update(best=state['rule_worse'], num_bad_epochs=0)


def score_weights(runner: Runner, weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """Validate other weights, unseen by the hooks that follow the run. All ranks must call it."""
    for pictures in hooks_of(runner, PicturesHook):
        if pictures.is_quick:
            pictures.settle()
    model = bare_model(runner)
    hooks = runner.hooks[:]
    own = {name: value.clone() for name, value in model.state_dict().items()}
    extensions = [hook for hook in hooks_of(runner, RunExtension) if hook.changes_scores]
    runner.hooks[:] = [*hooks_of(runner, ValLossHook), *extensions, *hooks_of(runner, ProgressHook)]
    try:
        model.load_state_dict(weights)
        return runner.val_loop.run()
    finally:
        runner.hooks[:] = hooks
        model.load_state_dict(own)
        model.train()
