"""`retina benchmark`: one table that compares configs."""

import copy
import sys
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine import Config, MMLogger

from retina_plugin.benchmarking import aspects, formats, recipe, runs, table
from retina_plugin.benchmarking.costs import measure
from retina_plugin.benchmarking.variants import Variant, read_sweep, rows_of
from retina_plugin.commands.records.benchmark import Benchmark
from retina_plugin.commands.records.train import Train
from retina_plugin.commands.report import Report
from retina_plugin.commands.train import build_config
from retina_plugin.compat.device import describe_device, use_device
from retina_plugin.config.catalog import load_config
from retina_plugin.config.overrides import apply_overrides
from retina_plugin.data.labels.loading import load_data
from retina_plugin.data.labels.options import DataOptions
from retina_plugin.errors import UserError
from retina_plugin.files import atomic_write, write_json
from retina_plugin.messages import warn
from retina_plugin.modelfile.file import trained_input
from retina_plugin.modelfile.migration import open_checkpoint
from retina_plugin.outputs import Outputs

_FILES = ('benchmark.json', 'benchmark.md', 'benchmark.csv', 'benchmark.tex')


def run(options: Benchmark) -> Report:
    MMLogger.get_current_instance().setLevel('WARNING')  # Counting FLOPs logs at INFO.
    folder = Path(options.work_dir)
    inputs = [*options.configs, *(options.checkpoints or ()), *(options.data or ())]
    with use_device(options.device), Outputs(folder, 'benchmark', _FILES, inputs=inputs):
        wanted = variants(options)
        for variant in wanted:  # These are said now, and not after hours of training.
            _warn_of_failures(table.make_row(variant.name, {}, [], variant.errors))
        rows = []
        for number, variant in enumerate(wanted, start=1):
            if variant.cfg:
                print(f'[{number}/{len(wanted)}] {variant.name}', file=sys.stderr)
            rows.append(_row(options, variant, folder))
        comparison = _table(options, wanted, rows)
        _write(comparison, folder)
    if others := runs.of_other_rows(wanted, folder):
        listed = ', '.join(path.name for path in others)
        warn(f'Kept the runs of rows that this table lacks: {listed}')
    return Report(asdict(comparison), formats.markdown(comparison))


def main(options: Benchmark) -> int:
    report = options.call()
    print(report)
    return int(any('errors' in row for row in report.values['rows']))


def _write(comparison: table.Table, folder: Path) -> None:
    write_json(folder / 'benchmark.json', asdict(comparison))
    contents = {
        'benchmark.md': f'{formats.markdown(comparison)}\n'.encode(),
        'benchmark.csv': formats.csv(comparison),
        'benchmark.tex': f'{formats.latex(comparison, folder.resolve().name)}\n'.encode(),
    }
    for name, content in contents.items():
        with atomic_write(folder / name) as file:
            file.write(content)


def variants(options: Benchmark) -> list[Variant]:
    """The rows to compare. One that can't be loaded has `errors`.

    Raises:
        UserError: None can be loaded or, with `same_recipe`, the first can't.
    """
    if options.checkpoints and len(options.checkpoints) != len(options.configs):
        raise UserError(
            '--checkpoints needs one file for each config. Write - where there is none.'
        )
    if options.checkpoints and options.train:
        raise UserError('Give --train or --checkpoints, not both.')
    if options.checkpoints and options.same_recipe:
        raise UserError("--same-recipe can't change how the --checkpoints were trained.")
    rows: list[Variant] = []
    written_rows = list(_written(options))
    _, first_written, _ = written_rows[0]
    for row, written, settings in written_rows:
        if not row.errors:
            with row.attempt('loading'):
                if options.same_recipe and rows:
                    mixed = recipe.with_detector(first_written, written)
                    own = _configured(options, row, mixed, settings)
                    row.cfg = recipe.held_equal(own, rows[0].cfg, written.model.backbone, settings)
                else:
                    row.cfg = _configured(options, row, copy.deepcopy(written), settings)
        rows.append(row)
        if options.same_recipe and rows[0].errors:
            break
    if all(row.errors for row in rows):
        raise UserError('\n'.join(dict.fromkeys(row.errors['loading'] for row in rows)))
    return rows


def _written(options: Benchmark) -> Iterator[tuple[Variant, Config, dict[str, Any]]]:
    """Each row, its config and its settings. A config's own sweep yields to `sweep`."""
    given_sweep = read_sweep(options.sweep) if options.sweep else None
    checkpoints = options.checkpoints or ['-'] * len(options.configs)
    names_taken = set()
    for config, given in zip(options.configs, checkpoints):
        checkpoint = None if given == '-' else given
        whole = Variant(Path(config.rpartition('::')[2]).name.removesuffix('.py'))
        base = Config()
        rows: list[tuple[str, dict[str, Any]]] = [('', {})]
        with whole.attempt('loading'):
            base = load_config(config)
            own_sweep = base.pop('sweep', None)
            rows = list(rows_of(given_sweep or own_sweep, options.grid))
        for row, settings in rows:
            name = f'{whole.name}: {row}' if row else whole.name
            while name in names_taken:
                name += f' ({checkpoint or config})'
            names_taken.add(name)
            yield Variant(name, checkpoint=checkpoint, errors={**whole.errors}), base, settings


def _configured(options: Benchmark, row: Variant, cfg: Config, settings: dict[str, Any]) -> Config:
    """What `train` would train with these settings. `image_size` among them is the option."""
    settings = {**options.cfg_options, **settings}
    size = settings.pop('image_size', options.image_size)
    if row.checkpoint and not size:
        size = trained_input(open_checkpoint(row.checkpoint)).size
    # A whole pipeline counts as written in the config, so that `image_size` scales it too.
    pipelines = [key for key in settings if key.endswith('pipeline')]
    apply_overrides(cfg, {key: settings.pop(key) for key in pipelines})
    cfg.setdefault('auto_tile', False)  # Or only some rows of a table would be tiled.
    cfg.update(auto_batch=None, auto_amp=None)  # Or a card would choose for each row by itself.
    own: dict = dict(image_size=size, cfg_options=settings, work_dir=None)
    return build_config(Train(**options.given(Train) | own), cfg, options.split)


def _row(options: Benchmark, variant: Variant, folder: Path) -> table.Row:
    if not variant.cfg:
        return table.make_row(variant.name, {}, [], variant.errors)
    outcomes = []
    weights = variant.checkpoint
    for seed in _seeds(options):
        with variant.attempt(f'training seed {seed}'):
            outcome = runs.train(variant, seed, folder)
            has_diverged = outcome['ap'] is None
            model = runs.model_of(variant, seed, folder)
            if not weights and not has_diverged and model.exists():
                weights = str(model)  # How long NMS takes depends on them.
            if has_diverged or _scored_stage(options) == 'val':
                outcomes.append(outcome)
                continue
            with variant.attempt(f'scoring seed {seed}'):
                outcomes.append(runs.score_trained(variant, outcome, folder))
    if variant.checkpoint and options.data:
        with variant.attempt('scoring'):
            outcomes.append(runs.score_checkpoint(variant, folder))
    costs = {}
    if not options.no_costs:
        with variant.attempt('costing'):
            costs = measure(variant.cfg, weights, options.repeats)
    row = table.make_row(variant.name, costs, outcomes, variant.errors)
    _warn_of_failures(row)
    return row


def _seeds(options: Benchmark) -> list[int]:
    return list(dict.fromkeys(options.seeds)) if options.train else []


def _scored_stage(options: Benchmark) -> str:
    """Whose data the AP is of: training's own validation, or the test loader, which has `split`."""
    return 'val' if options.train and options.split in (None, 'val') else 'test'


def _table(options: Benchmark, variants: list[Variant], rows: list[table.Row]) -> table.Table:
    """Raises UserError if there is nothing to show, so that an earlier table stays."""
    if all('errors' in row and not row.keys() & {'runs', 'parameters'} for row in rows):
        raise UserError('Every row failed, so no table was written.')
    configs = {variant.name: variant.cfg for variant in variants if variant.cfg}
    equal, differing = aspects.compare(configs)
    scored_on = None
    if any('ap' in row for row in rows):
        stage = _scored_stage(options)
        scored_on = aspects.in_words(partial(aspects.data_of, stage=stage), configs)
    trained_for = None
    chosen_on = None
    if options.train:
        trained_for = aspects.in_words(aspects.length_of, configs)
    if options.train and any(map(aspects.chooses_an_epoch, configs.values())):
        validated_on = aspects.in_words(partial(aspects.data_of, stage='val'), configs)
        chosen_on = scored_on if _split_holds_validation_images(options) else validated_on
    return table.Table(
        device=describe_device(),
        torch=str(torch.__version__),
        scored_on=scored_on,
        seeds=_seeds(options),
        equal=equal,
        differing=differing,
        rows=rows,
        backbone=aspects.in_words(aspects.backbone_of, configs),
        trained_for=trained_for,
        chosen_on=chosen_on,
    )


def _split_holds_validation_images(options: Benchmark) -> bool:
    """It does where they were held out of it, as of data with no splits of its own."""
    if not (options.data and options.split):
        return False
    data = load_data(options.data, **options.given(DataOptions))
    return data.given_name(options.split) == data.given_name('val')


def _warn_of_failures(row: table.Row) -> None:
    for failure in table.failures_of(row):
        warn(failure)
