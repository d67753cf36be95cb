"""`retina benchmark`: one table that compares configs."""

import copy
import sys
from collections.abc import Iterator
from dataclasses import asdict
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
from retina_plugin.compat.safe_load import load_checkpoint
from retina_plugin.config.catalog import load_config
from retina_plugin.config.lookup import datasets_of
from retina_plugin.config.overrides import apply_overrides
from retina_plugin.errors import UserError
from retina_plugin.files import atomic_write, write_json
from retina_plugin.messages import warn
from retina_plugin.modelfile.file import trained_input
from retina_plugin.outputs import Outputs


def run(options: Benchmark) -> Report:
    MMLogger.get_current_instance().setLevel('WARNING')  # Counting FLOPs logs at INFO.
    folder, rows = Path(options.work_dir), []
    names = [f'benchmark.{kind}' for kind in ('json', 'md', 'csv', 'tex')]
    inputs = [*options.configs, *(options.checkpoints or ()), *(options.data or ())]
    with use_device(options.device), Outputs(folder, 'benchmark', names, inputs=inputs):
        wanted = variants(options)
        for variant in wanted:  # These are said now, and not after hours of training.
            _warn_of_failures(table.make_row(variant.name, {}, [], variant.errors))
        for number, variant in enumerate(wanted, start=1):
            if variant.cfg:
                print(f'[{number}/{len(wanted)}] {variant.name}', file=sys.stderr)
            rows.append(_row(options, variant, folder))
        found = _table(options, wanted, rows)
        write_json(folder / 'benchmark.json', values := asdict(found))
        text, tex = formats.markdown(found), formats.latex(found)
        contents = f'{text}\n'.encode(), formats.csv(found), f'{tex}\n'.encode()
        for name, content in zip(names[1:], contents):
            with atomic_write(folder / name) as file:
                file.write(content)
    if others := runs.of_other_rows(wanted, folder):
        listed = ', '.join(path.name for path in others)
        warn(f'Kept the runs of rows that this table lacks: {listed}')
    return Report(values, text)


def main(options: Benchmark) -> int:
    print(report := options.call())
    return int(any('errors' in row for row in report.values['rows']))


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
    for row, written, settings in (found := [*_written(options)]):
        if not row.errors:
            with row.attempt('loading'):
                if options.same_recipe and rows:
                    mixed = recipe.with_detector(found[0][1], written)
                    own, backbone = (
                        _configured(options, row, mixed, settings),
                        written.model.backbone,
                    )
                    row.cfg = recipe.held_equal(own, rows[0].cfg, backbone, settings)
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
    sweep, taken = read_sweep(options.sweep) if options.sweep else None, set()
    for config, given in zip(options.configs, options.checkpoints or '-' * len(options.configs)):
        whole = Variant(Path(config.rpartition('::')[2]).name.removesuffix('.py'))
        base, rows = Config(), [('', dict[str, Any]())]
        with whole.attempt('loading'):
            own = (base := load_config(config)).pop('sweep', None)
            rows = [*rows_of(sweep or own, options.grid)]
        for row, settings in rows:
            name, checkpoint = (
                whole.name + (f': {row}' if row else ''),
                None if given == '-' else given,
            )
            while name in taken:
                name += f' ({checkpoint or config})'
            taken.add(name)
            yield Variant(name, checkpoint=checkpoint, errors={**whole.errors}), base, settings


def _configured(options: Benchmark, row: Variant, cfg: Config, settings: dict[str, Any]) -> Config:
    """What `train` would train with these settings. `image_size` among them is the option."""
    settings = {**options.cfg_options, **settings}
    size = settings.pop('image_size', options.image_size)
    if row.checkpoint and not size:
        size = trained_input(load_checkpoint(row.checkpoint)).size
    # A whole pipeline counts as written in the config, so that `image_size` scales it too.
    pipelines = [key for key in settings if key.endswith('pipeline')]
    apply_overrides(cfg, {key: settings.pop(key) for key in pipelines})
    cfg.setdefault('auto_tile', False)  # Or only some rows of a table would be tiled.
    own: dict = dict(image_size=size, cfg_options=settings, work_dir=None)
    return build_config(Train(**options.given(Train) | own), cfg, options.split)


def _row(options: Benchmark, variant: Variant, folder: Path) -> table.Row:
    if not variant.cfg:
        return table.make_row(variant.name, {}, [], variant.errors)
    outcomes, costs, weights = [], {}, variant.checkpoint
    for seed in dict.fromkeys(options.seeds) if options.train else ():
        with variant.attempt(f'training seed {seed}'):
            outcomes.append(run := runs.train(variant, seed, folder))
            model = runs.model_of(variant, seed, folder)
            if not weights and run['ap'] is not None and model.exists():
                weights = str(model)  # How long NMS takes depends on them.
    if variant.checkpoint and options.data:
        with variant.attempt('scoring'):
            outcomes.append(runs.score(variant, folder))
    if not options.no_costs:
        with variant.attempt('costing'):
            costs = measure(variant.cfg, weights, options.repeats)
    _warn_of_failures(row := table.make_row(variant.name, costs, outcomes, variant.errors))
    return row


def _table(options: Benchmark, variants: list[Variant], rows: list[table.Row]) -> table.Table:
    """Raises UserError if there is nothing to show, so that an earlier table stays."""
    if all('errors' in row and not row.keys() & {'runs', 'parameters'} for row in rows):
        raise UserError('Every row failed, so no table was written.')
    configs = {each.name: each.cfg for each in variants if each.cfg}
    scored = datasets_of(next(iter(configs.values())), 'val' if options.train else 'test')
    split = f'the {scored[0]["split"]} split' if options.data and scored else "each config's data"
    return table.Table(
        describe_device(),
        str(torch.__version__),
        split if any('ap' in row for row in rows) else None,
        [*dict.fromkeys(options.seeds)] if options.train else [],
        *aspects.compare(configs),
        rows,
    )


def _warn_of_failures(row: table.Row) -> None:
    for failure in table.failures_of(row):
        warn(failure)
