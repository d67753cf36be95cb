"""What a finished training run gives back, and the summary that it ends with."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from mmengine.runner import Runner

from retina_plugin.commands import advice
from retina_plugin.commands.records.train import Train
from retina_plugin.config.lookup import type_name
from retina_plugin.data.labels.findings import printable
from retina_plugin.engine.hooks.best_model import BestModelHook
from retina_plugin.engine.parts import hooks_of
from retina_plugin.engine.validation import START
from retina_plugin.evaluation.headline import headline, main_score, metric_named
from retina_plugin.messages import points
from retina_plugin.outputs import CURVES

Scores = dict[str, float]

_NEXT_TO_NOTHING = 0.05  # AP50.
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
    metrics: Scores
    work_dir: Path
    summary: str = field(default='', compare=False)
    start: Scores = field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        return self.summary or repr(self)

    def __repr__(self) -> str:
        return f'<Trained {self.model}: {headline(self.metrics) or "not validated"}>'


class Comparison(NamedTuple):
    """The starting model's AP and the trained one's, on the classes that both have."""

    before: float | None
    after: float | None
    wording: str

    @property
    def is_worse(self) -> bool:
        """By enough to show."""
        if self.before is None or self.after is None:
            return False
        return self.after < self.before and points(self.after) != points(self.before)


def outcome_of(runner: Runner, options: Train, folder: Path) -> Trained:
    """Log the summary of a run that has ended, with a warning if its model is of no use."""
    model = folder / 'model.pth'
    best = next((hook.best for hook in hooks_of(runner, BestModelHook)), None)
    if best is None:
        return Trained(model, {}, folder)
    start = runner.message_hub.get_info(START) or dict(scores={}, classes=[])
    comparison = compare(best, start['scores'], start['classes'])

    lines = _score_lines(best, getattr(runner, 'notes', ()))
    if comparison:
        has_views = type_name(runner.cfg.model) == 'MultiViewRetinaNet'
        alike = 'images and views' if has_views else 'images'
        lines.append(f'Starting model, on the same {alike}: {comparison.wording}')
    lines += ['', f'Model: {model}']
    if (folder / CURVES).exists():
        lines.append(f'Plots: {folder / CURVES}')
    lines.append(f'Log:   {folder / runner.timestamp / runner.timestamp}.log')
    lines += advice.next_commands(runner.cfg, options, str(model))
    summary = '\n'.join(lines)
    runner.logger.info(f'\n{summary}')

    for warning in _warnings(runner, best, comparison):
        runner.logger.warning(warning)
        summary += f'\n\n{warning}'
    return Trained(model, best, folder, summary, start['scores'])


def compare(best: Scores, start: Scores, known_classes: list[str]) -> Comparison | None:
    """The starting model is not marked down for classes that it never had."""
    ours = _by_class(best)
    theirs = _by_class(start)
    if start and ours.keys() <= set(known_classes):
        return Comparison(main_score(start), main_score(best), headline(start))
    shared = [name for name in known_classes if name in ours and name in theirs]
    if not shared:
        return None
    before = mean(theirs[name] for name in shared)
    after = mean(ours[name] for name in shared)
    wording = (
        f'AP {points(before)} on the {len(shared)} of these classes that it has, where this one '
        f'has {points(after)}'
    )
    return Comparison(before, after, wording)


def _score_lines(best: Scores, notes: Sequence[str]) -> list[str]:
    where = f'epoch {best["epoch"]:.0f}' if best['epoch'] else f'step {best["step"]:.0f}'
    lines = [f'Best weights, from {where}: {headline(best) or "not validated"}']
    lines += notes  # On the images that the score leaves out.
    by_class = _by_class(best)
    names = list(by_class)
    if len(names) > _CLASSES_SHOWN:
        lines.append(f'The {_CLASSES_SHOWN} weakest of {len(names):,} classes:')
        names = sorted(names, key=lambda name: by_class[name])[:_CLASSES_SHOWN]
    return lines + [f'  AP {points(by_class[name]):>5}  {printable(name)}' for name in names]


def _by_class(metrics: Scores) -> Scores:
    return {key.partition('bbox_AP/')[2]: ap for key, ap in metrics.items() if 'bbox_AP/' in key}


def _warnings(runner: Runner, best: Scores, comparison: Comparison | None) -> list[str]:
    warnings = []
    if comparison and comparison.is_worse:
        warnings.append(
            'This model is worse than the one it began from: its AP is '
            f'{points(comparison.after or 0)}, and that one has {points(comparison.before or 0)}. '
            'Keep using the starting model, or train again with more images, more --epochs or a '
            'lower optim_wrapper.optimizer.lr.'
        )
    ap50 = metric_named(best, 'bbox_mAP_50', -1)
    if 0 <= ap50 < _NEXT_TO_NOTHING:
        causes = ''.join(f'\n  - {cause}' for cause in advice.likely_causes(runner))
        warnings.append(
            f'This model learned next to nothing (AP50 {points(ap50)}). Likely causes:{causes}'
        )
    return warnings
