"""What `retina test` leaves behind: its files, its summary and its result."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.logging import print_log

from retina_plugin.commands.records.test import Test
from retina_plugin.config.lookup import datasets_of, dicts_in
from retina_plugin.data.labels.loading import load_data
from retina_plugin.data.labels.options import DataOptions
from retina_plugin.engine.checkpoints.folder import drop_other_configs
from retina_plugin.evaluation.false_alarms import FalseAlarms
from retina_plugin.evaluation.headline import flat_metrics, headline
from retina_plugin.evaluation.outcome import Evaluation
from retina_plugin.files import write_json
from retina_plugin.outputs import Outputs
from retina_plugin.toolkit.empty.scoring import summary_of
from retina_plugin.toolkit.reports.error_page import write_errors

CONFIG_ENDING = '_test.py'  # Of the config that the runner saves, so that training's stays.
_REPORTS = ('pr_curves.png', 'confusion_matrix.png', 'errors.csv', 'errors.html')


@dataclass(frozen=True)
class Scored:
    """A model's scores. Printing it gives the summary that scoring ends with.

    Attributes:
        metrics: As in `metrics.json`. In a distributed job only the first process has them.
        split: The split that was scored, or None for a config's own test data.
        details: Each class's AP, curve and best threshold, unless the config has another metric.
        false_alarms: The boxes found in the `empty` images, if any were given.
    """

    metrics: dict[str, float]
    split: str | None
    work_dir: Path
    details: Evaluation | None = field(default=None, compare=False)
    summary: str = field(default='', compare=False)
    false_alarms: FalseAlarms | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.summary or repr(self)

    def __repr__(self) -> str:
        return f'<Scored on {self.split or "test"}: {headline(self.metrics) or "no metrics"}>'


@contextmanager
def guarded_outputs(cfg: Config, options: Test) -> Iterator[Path]:
    """Guard the files that scoring writes, and give the path for the metrics."""
    folder = Path(cfg.work_dir)
    is_a_run = False
    with suppress(OSError, ValueError, TypeError):
        is_a_run = 'step' in list(json.loads((folder / 'metrics.json').read_bytes()))
    name = 'test_metrics.json' if is_a_run else 'metrics.json'  # Training's own stays.
    inputs = [options.model, options.config, *(options.data or ())]
    prefixes = (metric.get('outfile_prefix') for metric in dicts_in(cfg.test_evaluator))
    dumps = [options.out, *(f'{prefix}.bbox.json' for prefix in prefixes if prefix)]
    with ExitStack() as guards:
        guards.enter_context(Outputs(folder, 'test', [name, *_REPORTS], inputs=inputs))
        for dump in map(Path, filter(None, dumps)):
            guards.enter_context(Outputs(dump.parent, 'test', [dump.name], inputs=inputs))
        yield folder / name
    if not is_a_run:
        drop_other_configs(cfg, CONFIG_ENDING, own=options.has_labels and not options.is_onnx)


def scored_split(cfg: Config, options: Test) -> str | None:
    """The split's name, or that of the part of a lone image's area."""
    for dataset in dicts_in(cfg.test_dataloader):
        if dataset.get('part'):
            return dataset['part']
    return datasets_of(cfg, 'test')[0].split if options.data else None


def write_scores(
    options: Test,
    path: Path,
    *,
    split: str | None,
    metrics: Mapping[str, Any],
    details: Evaluation | None,
    alarms: FalseAlarms | None,
    notes: Sequence[str],
    knows_its_images: bool,
) -> Scored:
    """Write the metrics to `path` and the mistakes beside them, and log the summary.

    Args:
        notes: Sentences on the images that were left out.
        knows_its_images: The model file records what it trained on, so none of that was scored.
    """
    scores = flat_metrics(metrics)
    lines = []
    if options.has_labels:
        lines.append(f'On {_scored_images(options, split)}: {headline(scores) or "no metrics"}')
    if alarms:
        scores |= {f'coco/{key}': value for key, value in alarms.metrics().items()}
        lines += summary_of(alarms)
    write_json(path, scores)
    lines += [*notes, f'Metrics: {path}']
    if details or alarms:
        lines.append(f'Mistakes: {write_errors(details, path.parent, alarms)}')
    if split == 'test' and not knows_its_images:
        lines += _warnings_of_guessed_splits(options)
    summary = '\n'.join(lines)
    print_log(summary, 'current')
    return Scored(scores, split, path.parent, details, summary, alarms)


def _scored_images(options: Test, split: str | None) -> str:
    if not options.data:
        return "the config's test data"
    images = 'all the images' if split == 'all' else f'the {split} split'
    return f'{images} of {" and ".join(options.data)}'


def _warnings_of_guessed_splits(options: Test) -> Iterator[str]:
    for path in options.data or ():
        if 'test' not in load_data(path, **options.given(DataOptions)).given:
            yield (
                f'warning: All of {path} was scored, going by its name. If the model was '
                'trained on it, add --split val.'
            )
