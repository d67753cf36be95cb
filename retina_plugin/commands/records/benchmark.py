"""The options of `retina benchmark`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from retina_plugin.commands.records.base import Command
from retina_plugin.commands.records.train import Train
from retina_plugin.config.options import SETTINGS, Data
from retina_plugin.options import NAME, PATH, argument, as_in, option, several, switch, whole


@dataclass(frozen=True)
class Benchmark(Data, Command):
    """Compare configs by size, speed, memory and AP, or train a sweep over settings and seeds.

    The result's `values` are those of `benchmark.json`. A row that failed has `errors`.
    """

    module = 'benchmark'
    words = ('configs',)

    configs: tuple[str, ...] = argument(
        'Paths, shipped names or mmdet::folder/file.py.', several(PATH)
    )
    checkpoints: tuple[str, ...] | None = option(
        'A path or URL for each config, or - for none.', several(PATH)
    )
    split: str | None = option(
        'The split to score. By default, val with --train, and otherwise test or else val.', NAME
    )
    train: bool = switch('Train each row, and report its AP.')
    same_recipe: bool = switch(
        "Give every row the first row's data pipeline, backbone, optimiser and schedule."
    )
    seeds: tuple[int, ...] = option('Train each row once with each.', several(whole(0)), 0)
    sweep: str | None = option("Use this config's `sweep` for the rows.", PATH, metavar='CONFIG')
    grid: Mapping[str, Any] = option(
        'A row for each combination of values.', SETTINGS, {}, metavar='KEY=A,B'
    )
    cfg_options: Mapping[str, Any] = as_in(Train, 'cfg_options')
    epochs: int | None = as_in(Train, 'epochs')
    batch_size: int | None = as_in(Train, 'batch_size')
    image_size: int | None = as_in(Train, 'image_size')
    device: str | None = as_in(Train, 'device')
    repeats: int = option('How many steps to time.', whole(), 5)
    no_costs: bool = switch('Skip size, speed and memory.')
    work_dir: str = option('Where the table and the runs go.', PATH, 'work_dirs/benchmark')
