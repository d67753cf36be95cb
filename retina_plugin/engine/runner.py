"""The runner behind `retina train` and `retina test`."""

import copy
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmengine import Config, MMLogger, dist
from mmengine.device import get_device
from mmengine.model import MMDistributedDataParallel, revert_sync_batchnorm
from mmengine.optim import OptimWrapper
from mmengine.registry import RUNNERS
from mmengine.runner import Runner
from torch import nn

from retina_plugin.compat import coco_scores, late_scalars
from retina_plugin.compat.device import describe_device, why_no_gpu
from retina_plugin.compat.process_state import forget_instances, stop_workers
from retina_plugin.config.classes import require_support, share_classes
from retina_plugin.config.printing import QuickConfig
from retina_plugin.engine import data_checks, launch, rates, starting, validation
from retina_plugin.engine.checkpoints import resume
from retina_plugin.engine.checkpoints.folder import drop_other_configs, pointed_to
from retina_plugin.engine.checkpoints.hook import (
    SafeCheckpointHook,
    checkpoint_folders,
    checkpoint_hooks,
)
from retina_plugin.engine.console import guard_log_file, shorten_console
from retina_plugin.engine.extension import RunExtension
from retina_plugin.engine.fitting.run import choose_for_run
from retina_plugin.engine.hooks.best_model import score_start
from retina_plugin.engine.hooks.interrupt import InterruptHook
from retina_plugin.engine.hooks.progress import ProgressHook
from retina_plugin.engine.parts import bare_model, hooks_of
from retina_plugin.engine.safeguards import add_safeguards
from retina_plugin.errors import UserError
from retina_plugin.messages import counted
from retina_plugin.modelfile.foreign.importing import open_weights
from retina_plugin.modelfile.migration import open_checkpoint
from retina_plugin.modelfile.weights import classes_in, fit_weights, weights_in
from retina_plugin.ops.fast.paths import takes_gpu_path
from retina_plugin.outputs import Outputs


# In MMEngine's own registry, because that is where stock tools/train.py looks.
@RUNNERS.register_module()
class RetinaRunner(Runner):
    """MMEngine's Runner with this package's safeguards, for any MMDetection config.

    Besides stock's values, `resume='auto'` resumes if there is a checkpoint and otherwise starts
    from `load_from`.
    """

    resumed_from: str | None = None
    plan: dict[str, Any] | None = None  # What the schedule depends on. Checkpoints record it.
    flags: dict[str, Any] | None = None  # Those of `retina train`. Checkpoints record them too.
    _opened: dict[str, Any] | None = None  # The checkpoint to resume or start from, once read.
    notes: Sequence[str] = ()  # On the images that were left out of training or scoring.
    # Set by Runner.
    _resume: bool | str
    _load_from: Any
    _has_loaded: bool
    _train_dataloader: Any
    _train_loop: Any
    _randomness_cfg: dict[str, Any]
    param_schedulers: Any

    @classmethod
    def from_cfg(cls, cfg: Any) -> 'RetinaRunner':
        cfg = copy.deepcopy(cfg if isinstance(cfg, Config) else Config(cfg))
        object.__setattr__(cfg, '__class__', QuickConfig)
        add_safeguards(cfg)
        return super().from_cfg(cfg)

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        if self.distributed and not dist.is_distributed():
            launch.require_launcher(self.launcher)
            if get_device() == 'cpu':
                launch.join_on_cpu(self.launcher, env_cfg.get('dist_cfg', {}))
            elif get_device() == 'cuda':
                launch.require_own_gpu(self.launcher)
        super().setup_env(env_cfg)
        forget_instances(self.timestamp)

    def set_randomness(
        self, seed: Any, diff_rank_seed: bool = False, deterministic: bool = False
    ) -> None:
        if deterministic:  # Or older versions of torch refuse the matrix products of `ConvMuon`.
            os.environ.setdefault('CUBLAS_WORKSPACE_CONFIG', ':4096:8')
        super().set_randomness(seed, diff_rank_seed, deterministic)

    @dist.master_only
    def dump_config(self) -> None:
        """Save the config beside the log. The work folder gets it once the run can go ahead."""
        self.cfg.dump(Path(self.log_dir, self._config_name()))

    @dist.master_only
    def _publish_config(self) -> None:
        """Save it in the work folder too, unless a file of the user's is in the way."""
        self.dump_config()
        names = [self._config_name()]
        sources = self.cfg.text.splitlines()  # Among them, the paths of the config and its bases.
        with suppress(UserError), Outputs(self.work_dir, 'config', names, inputs=sources):
            super().dump_config()

    def _config_name(self) -> str:
        return Path(self.cfg.filename or f'{self.timestamp}.py').name

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        shorten_console(logger)
        guard_log_file(logger)
        return logger

    def wrap_model(self, model_wrapper_cfg: Any, model: nn.Module) -> nn.Module:
        if not self.distributed or get_device() != 'cpu' or model_wrapper_cfg is not None:
            return super().wrap_model(model_wrapper_cfg, model)
        return MMDistributedDataParallel(
            module=revert_sync_batchnorm(model),
            broadcast_buffers=False,
            find_unused_parameters=self.cfg.get('find_unused_parameters', False),
        )

    def train(self) -> nn.Module:
        try:
            for hook in checkpoint_hooks(self):
                hook.claim(self)
            self._settle_data()
            classes = self._build_train_loop()
            self.plan = rates.fit_schedule(self)
            self._announce(classes)
            if takes_gpu_path(next(self.model.parameters()).device):
                late_scalars.install(self.message_hub)
            model = super().train()
            if self.rank == 0 and self.cfg.get('work_dir'):
                drop_other_configs(self.cfg)
            return model
        finally:
            self._release()

    def _settle_data(self) -> None:
        """Check the data, and change the loaders' configs so that no scored image is trained on."""
        coco_scores.install()  # So that a head that would drop a box's score is refused.
        stages = ('train', 'val')
        data_checks.require_data(self.cfg, stages)
        self._open_checkpoint()
        data_checks.preflight(self.cfg, stages)
        share_classes([self._train_dataloader, self._val_dataloader])
        self.notes = validation.keep_apart(
            self, self._opened, self._val_dataloader, self._train_dataloader
        )
        for note in self.notes:
            self.logger.info(note)

    def _build_train_loop(self) -> list[str]:
        """Build it, with the batch and the precision that suit the card. Gives the classes."""
        loop_config = self._train_loop
        dataset = self.train_dataloader.dataset
        require_support(dataset, bare_model(self))
        classes = data_checks.classes_of(dataset)
        data_checks.require_class_count(self.cfg.get('model'), classes)
        for hook in hooks_of(self, RunExtension):
            hook.check(self)
        if self.cfg.get('left_to_card'):
            choose_for_run(self, self._opened, self._source())
            self.optim_wrapper = copy.deepcopy(self.cfg.optim_wrapper)
            batch_size = self.cfg.train_dataloader.get('batch_size')
            if batch_size != self._train_dataloader.get('batch_size'):
                self._train_dataloader['batch_size'] = batch_size
                self._train_loop = self.build_train_loop(loop_config)
        self.cfg.pop('left_to_card', None)  # So the saved config repeats the run.
        return classes

    def _announce(self, classes: Sequence[str]) -> None:
        others = f', in each of {self.world_size} processes' if self.distributed else ''
        self.logger.info(
            f'Training on {counted(len(self.train_dataloader.dataset), "image")} of '
            f'{counted(len(classes), "class")} for {self.max_iters:,} steps with seed '
            f'{self.seed}, on {describe_device()}{others}. Full log: {self.logger.log_file}'
        )
        if get_device() == 'cpu' and not self.cfg.get('device') and (why := why_no_gpu()):
            self.logger.warning(why)

    def _source(self) -> str:
        """The name of the file that has been opened, for messages."""
        return self.resumed_from or self._load_from

    def _release(self) -> None:
        """Give up the signal handlers, the folder's lock, the progress bar and the workers."""
        for hook in self.hooks:
            if isinstance(hook, InterruptHook | SafeCheckpointHook | ProgressHook):
                hook.release()
        for pictures in hooks_of(self, validation.PicturesHook):
            pictures.release()
        for loop in (self._train_loop, self._val_loop, self._test_loop):
            stop_workers(getattr(loop, 'dataloader', None))
        with suppress(OSError):  # A full disk, which has been reported.
            self.visualizer.close()

    def build_test_loop(self, loop: Any) -> Any:
        if isinstance(loop, dict):  # Asking for the loader or the evaluator builds it too.
            data_checks.require_data(self.cfg, ('test',))
            data_checks.preflight(self.cfg, ('test',))
            share_classes([self._test_dataloader])
            self._opened = open_checkpoint(self._load_from) if self._load_from else None
            self.notes = validation.keep_apart(self, self._opened, self._test_dataloader)
        return super().build_test_loop(loop)

    def test(self) -> dict[str, Any]:
        classes = data_checks.classes_of(self.test_dataloader.dataset)
        data_checks.require_class_count(self.cfg.get('model'), classes)
        try:
            return super().test()
        finally:
            self._release()

    def _open_checkpoint(self) -> None:
        """Read it before the loaders are built, as they need a resumed run's seed."""
        shared: list[Any] = [None]
        if self._resume and self.rank == 0:
            try:
                shared = [self._find_resumable()]
            except UserError as error:
                shared = [error]
        dist.broadcast_object_list(shared)  # Other nodes need not see rank 0's disk.
        found = shared[0]
        if isinstance(found, UserError):
            raise found
        if found is not None:
            source, checkpoint = found
            self.resumed_from = source
            self._opened = checkpoint
            resume.require_same_options(self, checkpoint, source)
            seed = checkpoint['meta'].get('seed')
            if seed is not None:
                self._randomness_cfg = {**self._randomness_cfg, 'seed': seed}
                self.set_randomness(**self._randomness_cfg)
            return
        if self._resume:
            self.logger.info(f'No checkpoint to resume in {self.work_dir}: starting a new run.')
        self._resume = False
        if self._load_from:
            self._opened = open_weights(self._load_from)

    def _find_resumable(self) -> tuple[str, dict[str, Any]] | None:
        if self._load_from and self._resume != 'auto':
            return self._load_from, resume.open_resumable(self._load_from)
        series = [folder.saved() for folder in checkpoint_folders(self)]
        pointed = pointed_to(self.work_dir)
        if pointed and not any(series):  # Another hook, or another naming scheme, wrote them.
            series = [[pointed]]
        return resume.open_newest(series)

    def scale_lr(self, optim_wrapper: OptimWrapper, auto_scale_lr: Any = None) -> None:
        batch = rates.scale_rates(self, optim_wrapper, auto_scale_lr or {})
        if self.plan is not None:
            scaled = [group['lr'] for group in optim_wrapper.param_groups]
            self.plan.update(batch=batch, rates=scaled)

    def _init_model_weights(self) -> None:
        init_weights = super()._init_model_weights
        starting.initialise(bare_model(self), init_weights, self._opened, self._source())

    def load_or_resume(self) -> None:
        if self.resumed_from and self._opened and self.plan:
            resume.restore(self, self._opened, self.resumed_from, self.plan)
        elif self._load_from and not self._has_loaded:
            self._load_weights(self._opened or open_checkpoint(self._load_from), self._load_from)
        self._opened = None
        self._has_loaded = True
        self._publish_config()  # Nothing is left that could refuse the run.

    def resume(self, filename: str, *args: Any, **kwargs: Any) -> None:
        """Have `train` carry on from this checkpoint."""
        self._resume = True
        self._load_from = filename

    def _load_weights(self, checkpoint: dict[str, Any], source: str) -> None:
        loops = (self._train_loop, self._test_loop, self._val_loop)
        loader = next(loop.dataloader for loop in loops if hasattr(loop, 'run'))
        model = bare_model(self)
        classes = data_checks.classes_of(loader.dataset)
        transfer = fit_weights(
            model, weights_in(checkpoint, source), classes_in(checkpoint), classes
        )
        if self.plan is None:  # Scoring.
            transfer.require_whole(source)
        else:
            transfer.require_useful(source)
        self._resume = False
        state = {**model.state_dict(), **transfer.state}
        self.call_hook('after_load_checkpoint', checkpoint={**checkpoint, 'state_dict': state})
        model.load_state_dict(state)
        self.logger.info(f'Loaded {source}. {transfer.describe()}'.rstrip())
        if transfer.missing and transfer.unused:
            self.logger.warning(
                f'{source} holds another network than the config, so some layers start afresh. '
                "Leave out the config to train the file's own network."
            )
        if self.plan and not transfer.missing and not transfer.unused:
            score_start(self, classes, classes_in(checkpoint))
