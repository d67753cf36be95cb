"""Keeping a run's validation scores true: of unseen images, and compared only on the same ones."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from mmengine.runner import Runner
from torch import Tensor

from retina_plugin.data.images.sketches import sketches_of
from retina_plugin.data.labels.seen import Seen
from retina_plugin.data.samples import unseen
from retina_plugin.engine.extension import RunExtension
from retina_plugin.engine.hooks.progress import ProgressHook
from retina_plugin.engine.hooks.val_loss import ValLossHook
from retina_plugin.engine.parts import bare_model, hooks_of
from retina_plugin.modelfile import stored_config
from retina_plugin.modelfile.file import portable_config, seen_in

START = 'starting_model'  # In the message hub: the `scores` of the weights that a run began with.


@dataclass(frozen=True)
class Provenance:
    """What a run's files say about its data.

    Attributes:
        seen: `Seen.as_text`, for this run and those before it.
        validated_on: A digest of all that a validation score depends on, besides the weights.
    """

    seen: str | None
    validated_on: str | None


def keep_apart(
    runner: Any, checkpoint: Mapping[str, Any] | None, scored: Any, trained: Any = None
) -> list[str]:
    """Settle the images of two loaders' configs, for a model that starts as `checkpoint`.

    Gives sentences on what was changed.
    """
    seen = Seen.of_text(seen_in(checkpoint or {}))
    if trained is not None:
        for hook in hooks_of(runner, RunExtension):
            seen = hook.widen_seen(runner, seen)
    runner.seen = seen
    train: Any = trained['dataset'] if isinstance(trained, Mapping) else {}
    val: Any = scored['dataset'] if isinstance(scored, Mapping) else {}
    if trained is None or (seen.by_name and runner.resumed_from):
        return unseen.for_scoring(train, seen) + unseen.for_scoring(val, seen)
    return unseen.for_training(train, val, seen)


def provenance(runner: Any) -> Provenance:
    """It is worked out once, from the built data sets."""
    if not hasattr(runner, 'provenance'):
        seen, val = getattr(runner, 'seen', Seen()), runner.val_loop and runner.val_dataloader
        parts = list(unseen.pictures_in(runner.train_dataloader.dataset))
        parts += ((one, 0 * share) for one, share in unseen.pictures_in(val and val.dataset))
        parts += (one for hook in hooks_of(runner, RunExtension) for one in hook.pictures())
        seen = seen.after(*map(np.concatenate, zip(*parts))) if parts else seen
        runner.provenance = Provenance(seen.as_text(), _digest(runner) if val else None)
    return runner.provenance


def _digest(runner: Runner) -> str | None:
    dataset, cfg = runner.val_dataloader.dataset, runner.cfg
    if not hasattr(dataset, 'get_data_info') or 'model' not in cfg:
        return None
    images = []
    for index, sketch in enumerate(sketches_of(*unseen.files_of(dataset))):
        info = dataset.get_data_info(index)
        path = info.get('img_path') or ''
        truth = [info.get(key) for key in ('instances', 'region', 'unlabelled_classes')]
        length = os.path.isfile(path) and os.path.getsize(path)
        images.append(hashlib.sha256(repr((sketch.tobytes(), length, truth)).encode()).digest())
    for hook in hooks_of(runner, RunExtension):
        images += hook.marks()
    how = portable_config(cfg), stored_config.plain(cfg.get('val_evaluator'))
    return hashlib.sha256(b''.join(sorted(images)) + repr(how).encode()).hexdigest()


def forget_scores(runner: Any, checkpoint: dict[str, Any]) -> None:
    """Take the validation scores out of a checkpoint that is resumed on other data."""
    if checkpoint['meta'].get('validated_on') in (None, provenance(runner).validated_on):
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
    model, hooks = bare_model(runner), runner.hooks[:]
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
