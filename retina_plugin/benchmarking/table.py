"""A comparison's rows and columns, and the sentences that go under it."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from retina_plugin.benchmarking.runs import SCORES, Run

Row = dict[str, Any]


def make_row(
    name: str, costs: Mapping[str, Any], runs: Sequence[Run], errors: Mapping[str, str]
) -> Row:
    """Costs, each run, and the mean and sample standard deviation of the runs that finished.

    Args:
        errors: Why each stage that failed did so.
    """
    row: Row = {'name': name, **costs}
    if runs:
        row['runs'] = list(runs)
    for key in (*SCORES, 'seconds'):
        if values := [run[key] for run in runs if run[key] is not None]:
            spread = statistics.stdev(values) if len(values) > 1 else None
            row[key] = {'mean': statistics.mean(values), 'std': spread}
    if diverged := sum(run['ap'] is None for run in runs):
        row['diverged'] = f'{diverged} of {len(runs)}'
    if errors:
        row.update(failed=', '.join(errors), errors=dict(errors))
    return row


class Column(NamedTuple):
    """A column of numbers has `digits`, and shows a row's value times `scale`."""

    key: str
    title: str
    digits: int | None = None
    scale: float = 1

    def numbers(self, row: Row) -> tuple[float | None, float | None]:
        """The value, and the seeds' spread."""
        value = row.get(self.key)
        if not isinstance(value, dict):
            return self._scaled(value), None
        return self._scaled(value['mean']), self._scaled(value['std'])

    def _scaled(self, value: float | None) -> float | None:
        return None if value is None else value * self.scale

    def text(self, row: Row) -> str:
        if self.digits is None:
            return row.get(self.key, '')
        return ' ± '.join(f'{n:.{self.digits}f}' for n in self.numbers(row) if n is not None)


NAME_COLUMN = Column('name', 'config')
COST_COLUMNS = (
    Column('parameters', 'params (M)', 2, 1e-6),
    Column('gflops', 'GFLOPs', 1),
    Column('input', 'input'),
    Column('train_images_per_second', 'train img/s', 2),
    Column('train_peak_mb', 'peak MB', 0),
    Column('latency_ms', 'latency ms', 0),
)
_COLUMNS = (
    NAME_COLUMN,
    *(Column(key, f'AP{key[2:].strip("_")}', 1, 100) for key in SCORES),
    *COST_COLUMNS,
    Column('seconds', 'train s', 0),
    Column('diverged', 'diverged'),
    Column('failed', 'failed'),
)


@dataclass(frozen=True)
class Table:
    """What `benchmark.json` holds.

    Attributes:
        scored_on: The data and split that AP is of, in words, if any row has an AP.
        seeds: Empty if nothing was trained.
        equal, differing: See `aspects.compare`.
        backbone, trained_for: In words, such as 'ResNet-50' and '12 epochs'.
        chosen_on: The split on which each run's best epoch was chosen. It equals `scored_on` if
            those are the same images, and is None if only each run's last epoch was validated.
    """

    device: str
    torch: str
    scored_on: str | None
    seeds: list[int]
    equal: list[str]
    differing: dict[str, list[str]]
    rows: list[Row]
    backbone: str
    trained_for: str | None = None
    chosen_on: str | None = None

    @property
    def columns(self) -> list[Column]:
        """Those that some row has."""
        return [column for column in _COLUMNS if any(column.key in row for row in self.rows)]

    def notes(self) -> list[str]:
        """Sentences on how the figures were made."""
        notes = [*self._notes_on_scores(), f'Backbone: {self.backbone}.']
        if len(self.rows) > 1 and self.equal:
            notes.append(f'Equal in all rows: {", ".join(self.equal)}.')
        if self.differing:
            aspects = (
                aspect if len(names) == len(self.rows) - 1 else f'{aspect} ({"; ".join(names)})'
                for aspect, names in self.differing.items()
            )
            notes.append(f'Not as in the first row: {", ".join(aspects)}.')
        return [*notes, f'On {self.device}, with torch {self.torch}.']

    def _notes_on_scores(self) -> list[str]:
        if not self.scored_on:
            return []
        scored = f'AP is on {self.scored_on}.'
        if not self.seeds:
            return [scored, 'Checkpoints are as given, and may have been chosen on that data.']
        if len(self.seeds) == 1:
            runs = f'It is from one run with seed {self.seeds[0]}'
        else:
            seeds = ', '.join(map(str, self.seeds))
            runs = f'It is the mean ± standard deviation of runs with seeds {seeds}'
        if self.chosen_on is None:
            chosen = 'Each run is scored at its end.'
        elif self.chosen_on == self.scored_on:
            chosen = 'The best epoch was chosen on those same images, which flatters AP.'
        else:
            chosen = f'The best epoch was chosen on {self.chosen_on}.'
        return [scored, f'{runs}, trained for {self.trained_for}.', chosen]

    def failures(self) -> list[str]:
        """Why each row failed."""
        return [failure for row in self.rows for failure in failures_of(row)]


def cells(columns: Sequence[Column], rows: Sequence[Row]) -> list[list[str]]:
    """The titles, and then each row's text."""
    lines = [[column.text(row) for column in columns] for row in rows]
    return [[column.title for column in columns], *lines]


def failures_of(row: Row) -> list[str]:
    """A sentence for each stage that failed."""
    return [f'{row["name"]} failed at {at}: {why}' for at, why in row.get('errors', {}).items()]
