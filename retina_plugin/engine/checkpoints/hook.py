"""Saving checkpoints so that there is always a whole one to resume from."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.dist import is_main_process
from mmengine.runner import Runner
from mmengine.utils import apply_to

from retina_plugin.compat.training import OpenCheckpointHook
from retina_plugin.engine.checkpoints import folder as layout
from retina_plugin.engine.checkpoints.earlier import is_own, make_way
from retina_plugin.engine.checkpoints.resume import has_corrections
from retina_plugin.engine.extension import RunExtension
from retina_plugin.engine.hooks.divergence import Diverged, DivergenceHook
from retina_plugin.engine.optim import GuardedOptimWrapper
from retina_plugin.engine.parts import bare_model, hooks_of
from retina_plugin.engine.validation import provenance
from retina_plugin.errors import UserError
from retina_plugin.files import atomic_write
from retina_plugin.modelfile.file import portable_config
from retina_plugin.runtime.formats import FORMAT_VERSION


def snapshot(runner: Runner, epoch: int, step: int, **state: Any) -> dict[str, Any]:
    """A checkpoint in MMEngine's layout, after `epoch` whole epochs and `step` steps in all.

    Hooks add their part, so with EMA its `state_dict` holds the averaged weights.

    Raises:
        Diverged: A weight is not finite.
    """
    weights = bare_model(runner).state_dict()
    for name, value in weights.items():
        if not value.isfinite().all():
            raise Diverged(
                f'Training diverged by step {step}: {name} is not finite, so it was not saved. '
                'The likely cause is a learning rate that is too high.'
            )
    # Logged values and the ETA are left out. They are objects that plain torch.load refuses.
    info = {key: value for key, value in runner.message_hub.runtime_info.items() if key != 'eta'}
    meta = dict(
        epoch=epoch,
        iter=step,
        seed=runner.seed,
        cfg=info.get('cfg'),
        experiment_name=runner.experiment_name,
        dataset_meta=getattr(runner.train_dataloader.dataset, 'metainfo', {}),
        plan=getattr(runner, 'plan', None),
        validated_on=provenance(runner).validated_on,
        corrected=has_corrections(runner.cfg),
        flags=getattr(runner, 'flags', None),
        extensions=[hook.flag for hook in hooks_of(runner, RunExtension)],
    )
    config = portable_config(runner.cfg) if 'model' in runner.cfg else None
    checkpoint = dict(
        format_version=FORMAT_VERSION,
        seen=provenance(runner).seen,
        config=config,
        meta=meta,
        state_dict=weights,
        message_hub=dict(log_scalars={}, runtime_info=info, resumed_keys={}),
        **state,
    )
    runner.call_hook('before_save_checkpoint', checkpoint=checkpoint)
    return checkpoint


def _write(runner: Runner, path: Path, checkpoint: dict[str, Any]) -> None:
    if path.exists() and not is_own(runner, path):
        runner.logger.warning(f'Moved {path.name} to {layout.set_aside([path], path.parent)}.')
    for key in checkpoint.keys() & {'state_dict', 'ema_state_dict', 'optimizer'}:
        checkpoint[key] = apply_to(checkpoint[key], torch.is_tensor, torch.Tensor.cpu)
    with atomic_write(path) as file:
        torch.save(checkpoint, file)


@HOOKS.register_module()
class SafeCheckpointHook(OpenCheckpointHook):
    """`CheckpointHook` that writes, syncs and renames, and only then deletes older files.

    It takes stock's arguments, for local folders. Files that a run would overwrite are first moved
    to a subfolder, and it deletes only checkpoints of its own.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if '://' in str(self.out_dir) or self.backend_args or self.file_client_args:
            raise UserError(
                'SafeCheckpointHook writes to local folders, so it can honour no remote out_dir, '
                'backend_args or file_client_args. Remove them from default_hooks.checkpoint.'
            )
        self._lock: ExitStack | None = None

    def folder(self, runner: Runner) -> layout.CheckpointFolder:
        """Where this run's checkpoints are."""
        work_dir = Path(runner.work_dir)
        own = self.out_dir in (None, runner.work_dir)
        place = work_dir if own else Path(self.out_dir, work_dir.name).absolute()
        return layout.CheckpointFolder(place, self.filename_tmpl)

    def claim(self, runner: Runner) -> None:
        """Lock the work folder, unless this run has. Raises UserError if another run has."""
        if is_main_process() and not any(hook._lock for hook in checkpoint_hooks(runner)):
            self._lock = layout.claim(Path(runner.work_dir))

    def before_train(self, runner: Runner) -> None:
        self.claim(runner)
        if is_main_process() and self is checkpoint_hooks(runner)[0]:
            make_way(runner, checkpoint_folders(runner))

    def after_train(self, runner: Runner) -> None:
        super().after_train(runner)
        self.release()

    def release(self) -> None:
        """Let other runs use the work folder."""
        if self._lock:
            self._lock.close()
        self._lock = None

    def save_due(self, runner: Runner) -> None:
        if self.by_epoch:
            self.save(runner, runner.epoch + 1, runner.iter)
        else:
            self.save(runner, runner.epoch, runner.iter + 1)

    def save(self, runner: Runner, epoch: int, step: int) -> Path:
        """Save after `epoch` whole epochs and `step` steps in all. All ranks must call it."""
        for guard in hooks_of(runner, DivergenceHook):
            guard.check(runner)
        if isinstance(runner.optim_wrapper, GuardedOptimWrapper):
            runner.optim_wrapper.share_pending_grads()
        folder = self.folder(runner)
        if not self.by_epoch:
            path = folder.path(step)
        elif into_epoch := step - epoch * len(runner.train_dataloader):
            path = folder.path(epoch + 1, into_epoch)
        else:
            path = folder.path(epoch)
        self.last_ckpt = str(path)
        if is_main_process():
            _write(runner, path, snapshot(runner, epoch, step, **self._training_state(runner)))
            layout.point_to(runner.work_dir, path)
            folder.prune(self.max_keep_ckpts, partial(is_own, runner))
        return path

    def _training_state(self, runner: Runner) -> dict[str, Any]:
        state: dict[str, Any] = {}
        if self.save_optimizer:
            state['optimizer'] = runner.optim_wrapper.state_dict()
        if self.save_param_scheduler:
            state['param_schedulers'] = [s.state_dict() for s in runner.param_schedulers or ()]
        return state

    def save_if_best(self, runner: Runner, metrics: dict[str, Any]) -> None:
        if not is_main_process():
            return
        folder = self.folder(runner)
        name = folder.path(runner.epoch if self.by_epoch else runner.iter).name
        for key, rule in zip(self.key_indicators, self.rules):
            record = 'best_score' if len(self.key_indicators) == 1 else f'best_score_{key}'
            best = runner.message_hub.get_info(record, self.init_value_map[rule])
            if not self.is_better_than[key](metrics[key], best):
                continue
            runner.message_hub.update_info(record, float(metrics[key]))
            prefix = f'best_{key}_'.replace('/', '_')
            path = folder.folder / (prefix + name)
            _write(runner, path, snapshot(runner, runner.epoch, runner.iter))
            bests = layout.CheckpointFolder(folder.folder, prefix + self.filename_tmpl)
            bests.prune(1, partial(is_own, runner))
            if len(self.key_indicators) == 1:
                self.best_ckpt_path = str(path)
            else:
                self.best_ckpt_path_dict[key] = str(path)


def checkpoint_hooks(runner: Runner) -> list[SafeCheckpointHook]:
    """The runner's hooks that save. First come those whose files hold all that a resume needs."""
    hooks = hooks_of(runner, SafeCheckpointHook)
    return sorted(hooks, key=lambda hook: not (hook.save_optimizer and hook.save_param_scheduler))


def checkpoint_folders(runner: Runner) -> list[layout.CheckpointFolder]:
    """Where those hooks save, each place and naming once."""
    folders = [hook.folder(runner) for hook in checkpoint_hooks(runner)]
    return list({(place.folder, place.template): place for place in folders}.values())
