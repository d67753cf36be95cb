"""Keeping the best weights in `model.pth`, and their scores in `metrics.json`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmdet.registry import HOOKS
from mmengine.dist import broadcast_object_list, master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor

from retina_plugin.data.labels.classes import match_names
from retina_plugin.engine.checkpoints.hook import snapshot
from retina_plugin.engine.data_checks import classes_of
from retina_plugin.engine.parts import bare_model
from retina_plugin.engine.validation import START, provenance, score_weights, validation_digest
from retina_plugin.errors import UserError
from retina_plugin.evaluation.headline import flat_metrics, headline, main_score
from retina_plugin.evaluation.metric import evaluation_of
from retina_plugin.files import atomic_write, write_json
from retina_plugin.modelfile.file import ModelFile, portable_config, save_model
from retina_plugin.modelfile.migration import open_checkpoint
from retina_plugin.modelfile.weights import weights_in


def score_start(runner: Runner, classes: Sequence[str], known: Sequence[str]) -> None:
    """Note the scores of the model that a run starts as, if it knows any of the run's classes."""
    shared = [name for name, at in zip(classes, match_names(classes, known)) if at >= 0]
    if shared and runner.val_loop is not None:
        scores = flat_metrics(score_weights(runner, bare_model(runner).state_dict()))
        runner.message_hub.update_info(START, dict(scores=scores, classes=shared))
        runner.logger.info(f'Validation before training: {headline(scores)}')


@HOOKS.register_module()
class BestModelHook(Hook):
    """After each validation, writes both files if the AP is the highest so far.

    With no validation they hold the last weights.
    """

    priority = 'LOWEST'  # By now EMA has put the training weights back, as `snapshot` expects.

    def __init__(self) -> None:
        self.best: dict[str, float] | None = None
        self._training = False

    def before_train(self, runner: Runner) -> None:
        self._training = True
        shared = [self._take_up(runner) if runner.iter else None]
        broadcast_object_list(shared)  # Other nodes need not see rank 0's disk.
        if shared[0] is not None:
            runner.logger.info('Scoring model.pth again, as the data or the scoring has changed.')
            self._rescore(runner, shared[0], flat_metrics(score_weights(runner, shared[0])))

    @master_only
    def _take_up(self, runner: Runner) -> dict[str, Tensor] | None:
        """Read what there is to beat. Gives its weights, if their scores are of other data."""
        path = Path(runner.work_dir, 'model.pth')  # It may be newer than the checkpoint.
        if not path.exists():
            return None
        try:
            content = open_checkpoint(path)
        except UserError as error:
            runner.logger.warning(f'{error} The next validation replaces it.')
            return None
        self.best = flat_metrics(content.get('metrics', {}))
        # The run may have been killed between writing one file and the other.
        write_json(path.with_name('metrics.json'), self.best)
        now = validation_digest(runner)
        stale = now and now != content.get('meta', {}).get('validated_on')
        return weights_in(content, str(path)) if stale else None

    @master_only
    def _rescore(self, runner: Runner, weights: dict[str, Tensor], new: dict[str, float]) -> None:
        where = {key: (self.best or {}).get(key, 0) for key in ('epoch', 'step')}
        kept = Path(runner.work_dir, f'model_step_{where["step"]:.0f}.pth')
        if not kept.exists():  # They may be beaten on this data, and still be the best on that.
            with atomic_write(kept) as file:
                file.write(kept.with_name('model.pth').read_bytes())
        runner.logger.info(f'On the present data: {headline(new)}. The earlier file is {kept}')
        self._save(runner, new, weights, where)

    @master_only
    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        if not self._training:
            return
        scores = flat_metrics(metrics)
        score = main_score(scores)
        best = main_score(self.best or {})
        improved = best is None or (score is not None and score >= best)
        if improved:
            self._save(runner, scores)
        mark = '  (best so far)' if improved else ''
        where = f'epoch {runner.epoch}' if runner.epoch else f'step {runner.iter}'
        runner.logger.info(f'Validation after {where}: {headline(scores)}{mark}')

    @master_only
    def after_train(self, runner: Runner) -> None:
        if main_score(self.best or {}) is None and (self.best or {}).get('step') != runner.iter:
            self._save(runner, {})
        self._training = False

    def _save(
        self, runner: Runner, scores: dict[str, float], weights: Any = None, where: Any = None
    ) -> None:
        classes = classes_of(runner.train_dataloader.dataset)
        scored = evaluation_of(runner.val_evaluator) if scores else None
        thresholds = scored.thresholds if scored else {}
        self.best = scores | (where or {'epoch': runner.epoch, 'step': runner.iter})
        weights = weights or snapshot(runner, runner.epoch, runner.iter)['state_dict']
        config = portable_config(runner.cfg)
        model = ModelFile(
            weights, classes, config, thresholds, self.best, runner.seed, **vars(provenance(runner))
        )
        save_model(Path(runner.work_dir, 'model.pth'), model)
        write_json(Path(runner.work_dir, 'metrics.json'), self.best)
