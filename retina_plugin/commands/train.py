"""`retina train`: training a detector, and saying how it went."""

import shlex
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mean
from typing import Any

from mmengine import Config
from mmengine.runner import Runner

from retina_plugin.choices import DEFAULT_CONFIG, FAST_CONFIG, LITE_CONFIG, PLUS_CONFIG
from retina_plugin.commands import unlabelled
from retina_plugin.commands.records.train import Train
from retina_plugin.compat.safe_load import load_checkpoint
from retina_plugin.config import flags, sizing
from retina_plugin.config.augment import apply_augment
from retina_plugin.config.build import finish_config, start_config
from retina_plugin.config.catalog import load_config
from retina_plugin.config.input import input_of, settle_for_training
from retina_plugin.config.lookup import datasets_of, dicts_in, type_name
from retina_plugin.config.tiling import choose_tile
from retina_plugin.data.labels.findings import printable
from retina_plugin.data.labels.options import DataOptions
from retina_plugin.data.samples.measures import data_behind
from retina_plugin.engine import data_checks
from retina_plugin.engine.checkpoints.folder import POINTER
from retina_plugin.engine.hooks.best_model import BestModelHook, headline, metric_named
from retina_plugin.engine.parts import hooks_of
from retina_plugin.engine.running import running
from retina_plugin.engine.validation import START
from retina_plugin.errors import UserError
from retina_plugin.modelfile.file import load_model, trained_input
from retina_plugin.modelfile.finetune import input_to_keep, recipe_for
from retina_plugin.options import flag
from retina_plugin.runtime.images.input import READING, Input
from retina_plugin.toolkit.teacher.hook import teachers_labels

_NEXT_TO_NOTHING = 0.05  # AP50.
_FEW_STEPS, _FEW_IMAGES = 500, 50
_CLASSES_SHOWN = 20


@dataclass(frozen=True)
class Trained:
    """A finished training run. Printing it gives the summary that training ends with.

    Attributes:
        model: The `model.pth` with the best weights.
        metrics: Their validation scores, with their `epoch` and `step`, as in `metrics.json`.
            In a distributed job only the first process has them.
        start: The scores, on the same images, of the model that it was fine-tuned from, if that
            has any of its classes.
    """

    model: Path
    metrics: dict[str, float]
    work_dir: Path
    summary: str = field(default='', compare=False)
    start: dict[str, float] = field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        return self.summary or repr(self)

    def __repr__(self) -> str:
        return f'<Trained {self.model}: {headline(self.metrics) or "not validated"}>'


def run(options: Train) -> Trained:
    base = None
    if options.load_from and not options.config:
        base, kept = recipe_for(options.load_from, options.input)
        options = replace(options, tile=kept.tile, bands=kept.bands, image_size=kept.size)
    return _fit(_with_labelled_data(options), *settle(options, base))


def main(options: Train) -> int:
    options.call()  # The summary is the end of the log.
    return 0


def build_config(options: Train, base: Config | None = None, split: str | None = None) -> Config:
    """The config to train with. See `start_config`."""
    return settle(options, base, split)[0]


def settle(
    options: Train, base: Config | None, split: str | None = None
) -> tuple[Config, list[str]]:
    """That config, and sentences on what was chosen. Options take effect in this order."""
    labelled = _with_labelled_data(options)
    cfg = start_config(labelled, 'train', base, split)
    if cfg.get('sweep'):
        raise UserError(
            f'{options.config} is a sweep. Run: retina benchmark {options.config} --train'
        )
    if options.teacher:
        flags.apply_teacher(cfg, options.teacher)
    if options.teacher and labelled.data != options.data:
        data = [*(labelled.data or ()), _model_labelled(options, cfg, options.teacher)]
        flags.apply_data(cfg, data, split=split, **options.given(DataOptions))
    if options.epochs:
        flags.apply_epochs(cfg, options.epochs)
    if options.augment:
        apply_augment(cfg, options.augment)
    if options.missing_labels:
        flags.apply_missing_labels(cfg)
    if options.empty:
        flags.apply_empty(cfg, options.empty)
    if options.amp:
        flags.apply_amp(cfg)
    if options.tensorboard:
        flags.apply_tensorboard(cfg)
    if options.seed is not None:
        cfg.merge_from_dict({'randomness.seed': options.seed})
    if options.load_from:
        cfg.load_from = options.load_from
    if any(key.startswith('param_scheduler') for key in options.cfg_options):
        cfg.fit_warmup = False

    finish_config(cfg, options)
    chosen, choices = _settle_input(options, cfg)
    choices += sizing.fit_to_data(cfg, chosen, options.cfg_options, bool(options.epochs))
    if chosen.given(READING):
        choices.append(chosen.describe())
    mines = 'miner' in (cfg.model.get('train_cfg') or ())
    if mines and type_name(cfg.model.get('bbox_head', {})) == 'RetinaHead':
        raise UserError("RetinaHead ignores train_cfg.miner. Use type='PriorRetinaHead'.")
    if options.auto_scale_lr:
        cfg.merge_from_dict({'auto_scale_lr.enable': True})
    scaling = cfg.get('auto_scale_lr') or {}
    if scaling.get('enable') and 'base_batch_size' not in scaling:
        raise UserError(
            'Scaling the learning rate needs the batch that it was written for. Add '
            '--cfg-options auto_scale_lr.base_batch_size=N'
        )
    newest = options.resume in (True, 'auto')
    if newest and cfg.runner_type == 'RetinaRunner':
        cfg.resume = 'auto'
    elif options.resume:
        cfg.resume, cfg.load_from = True, None if newest else options.resume
    return cfg, choices


def _with_labelled_data(options: Train) -> Train:
    """These options, less the data that is for the teacher to label."""
    if not options.teacher or not (bare := unlabelled.unlabelled_among(options.data or ())):
        return options
    if not (rest := tuple(path for path in options.data or () if path not in bare)):
        raise UserError(
            f'{bare[0]} has no labels, so there is nothing to score the model on. Give a '
            'labelled data set as --data too.'
        )
    return replace(options, data=rest)


def _model_labelled(options: Train, cfg: Config, teacher: str) -> str:
    classes = datasets_of(cfg, 'train')[0]['metainfo']['classes']
    teachers_labels(load_model(teacher), teacher, classes)  # Before the slow part.
    unlabelled.refuse_edits(classes, options)
    folder = options.work_dir or options.cfg_options.get('work_dir') or cfg.work_dir
    bare = unlabelled.unlabelled_among(options.data or ())
    return unlabelled.label(bare, teacher, folder, options.device)


def _settle_input(options: Train, cfg: Config) -> tuple[Input, list[str]]:
    """What was asked for comes first, then what the weights were trained on, then the data."""
    last = _last_input(options, cfg) if options.resume else None
    earlier = last or input_to_keep(cfg.get('load_from'))
    data = data_behind(datasets_of(cfg, 'train'))
    tile, said = choose_tile(cfg, options.input, data, earlier, options.cfg_options)
    asked, surveyed = options.input.changed(tile=tile), not input_of(cfg).scaling
    chosen = settle_for_training(cfg, asked)
    if last and surveyed and chosen.scaling:  # The training images may not be the same.
        chosen = settle_for_training(cfg, asked.changed(scaling=last.scaling))
    return chosen, [said] if said else []


def _last_input(options: Train, cfg: Config) -> Input | None:
    """That of the run to be resumed. The runner says what is wrong, if there is none."""
    with suppress(OSError, UserError):
        path: Any = options.resume
        if path in (True, 'auto'):
            path = Path(cfg.work_dir, Path(Path(cfg.work_dir, POINTER).read_text()).name)
        return trained_input(load_checkpoint(str(path)))
    return None


def _fit(options: Train, cfg: Config, choices: list[str]) -> Trained:
    data_checks.require_data(cfg, ('train', 'val'))
    folder = Path(cfg.work_dir)
    with running(cfg) as runner:
        for choice in choices:
            runner.logger.info(choice)
        runner.train()
    best = next((hook.best for hook in hooks_of(runner, BestModelHook)), None)
    if best is None:
        return Trained(folder / 'model.pth', {}, folder)
    start = runner.message_hub.get_info(START) or dict(scores={}, classes=[])
    alike = 'images and views' if type_name(cfg.model) == 'MultiViewRetinaNet' else 'images'
    summary = '\n'.join(
        [*_scores(best), *_beside(best, alike, **start), '', *_places(folder, runner, options)]
    )
    runner.logger.info(f'\n{summary}')
    if 0 <= (ap50 := metric_named(best, 'bbox_mAP_50', -1)) < _NEXT_TO_NOTHING:
        causes = ''.join(f'\n  - {cause}' for cause in _likely_causes(cfg, runner))
        warning = f'This model learned next to nothing (AP50 {ap50:.3f}). Likely causes:{causes}'
        runner.logger.warning(warning)
        summary += f'\n\n{warning}'
    return Trained(folder / 'model.pth', best, folder, summary, start['scores'])


def _scores(best: dict[str, float]) -> list[str]:
    where = f'epoch {best["epoch"]:.0f}' if best['epoch'] else f'step {best["step"]:.0f}'
    lines = [f'Best weights, from {where}: {headline(best) or "not validated"}']
    by_class = _by_class(best)
    if len(by_class) > _CLASSES_SHOWN:
        lines.append(f'The {_CLASSES_SHOWN} weakest of {len(by_class):,} classes:')
        by_class = dict(sorted(by_class.items(), key=lambda item: item[1])[:_CLASSES_SHOWN])
    return lines + [f'  AP {ap:.3f}  {printable(name)}' for name, ap in by_class.items()]


def _by_class(metrics: dict[str, float]) -> dict[str, float]:
    return {name: ap for key, ap in metrics.items() if (name := key.partition('bbox_AP/')[2])}


def _beside(
    best: dict[str, float], alike: str, scores: dict[str, float], classes: list[str]
) -> list[str]:
    """The starting model's scores. It is not marked down for classes that it never had."""
    ours, theirs = _by_class(best), _by_class(scores)
    if scores and ours.keys() <= set(classes):
        return [f'Starting model, on the same {alike}: {headline(scores)}']
    if not (shared := [name for name in classes if name in ours and name in theirs]):
        return []
    before, after = (mean(each[name] for name in shared) for each in (theirs, ours))
    return [
        f'Starting model, on the same {alike}: AP {before:.3f} on the {len(shared)} of these '
        f'classes that it has, where this one has {after:.3f}'
    ]


def _places(folder: Path, runner: Runner, options: Train) -> list[str]:
    model = str(folder / 'model.pth')
    given = options.data_flags() or [str(options.config)]
    test = [model, *given] if options.data else [*given, model]
    return [
        f'Model: {model}',
        *([f'Plots: {plots}'] if (plots := folder / 'curves.png').exists() else []),
        f'Log:   {folder / runner.timestamp / runner.timestamp}.log',
        f'Next:  retina test {shlex.join(test)}',
        f'       retina predict {shlex.quote(model)} NEW_IMAGES --out found',
        *_other_recipes(runner.cfg, options, model),
    ]


def _other_recipes(cfg: Config, options: Train, model: str) -> list[str]:
    """After a recipe for photographs, the commands for a faster and a more accurate one."""
    recipe, data = Path(cfg.filename or '').stem, options.data_flags()
    if not data:
        return []
    for name in ('image_size', 'tile', 'bands', 'augment'):
        if value := getattr(options, name):
            data += [flag(name), ','.join(map(str, value)) if name == 'bands' else str(value)]
    data += [flag('missing_labels')] * options.missing_labels
    data += [word for folder in options.empty or () for word in (flag('empty'), folder)]
    faster, better = [], []
    if recipe in (DEFAULT_CONFIG, PLUS_CONFIG):
        faster = [FAST_CONFIG, *data, '--teacher', model]
        plus = load_config(PLUS_CONFIG).model
        if cfg.model.type != plus.type and cfg.model.backbone.get('name') == plus.backbone.name:
            better = [PLUS_CONFIG, *data, '--load-from', model]
    elif recipe in (FAST_CONFIG, LITE_CONFIG) and not options.teacher:
        better = [DEFAULT_CONFIG, *data]
    others = {'For faster predictions': faster, 'For higher AP, more slowly': better}
    return [f'{why}: retina train {shlex.join(words)}' for why, words in others.items() if words]


def _likely_causes(cfg: Config, runner: Runner) -> list[str]:
    causes = []
    if runner.iter < _FEW_STEPS:
        causes.append(f'It trained for only {runner.iter} steps. Raise --epochs.')
    pretrained = any(
        type_name(part) == 'Pretrained' or part.get('pretrained') for part in dicts_in(cfg.model)
    )
    if not pretrained and not cfg.get('load_from'):
        causes.append('It started from random weights. Use --load-from, or the default config.')
    if (images := len(runner.train_dataloader.dataset)) < _FEW_IMAGES:
        causes.append(f'An epoch has only {images} images. Label more.')
    return [
        *causes,
        'The boxes are misread or misplaced. Look at them: retina check DATA --report report',
        'The objects are too small at this image size. Raise --image-size, or use --tile.',
        'The learning rate does not suit, if the loss in curves.png does not fall.',
    ]
