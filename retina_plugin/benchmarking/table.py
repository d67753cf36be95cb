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
        mean, spread = (value['mean'], value['std']) if isinstance(value, dict) else (value, None)
        return mean and mean * self.scale, spread and spread * self.scale

    def text(self, row: Row) -> str:
        if self.digits is None:
            return row.get(self.key, '')
        return ' ± '.join(f'{n:.{self.digits}f}' for n in self.numbers(row) if n is not None)


_COLUMNS = (
    Column('name', 'config'),
    *(Column(key, f'AP{key[2:].strip("_")}', 1, 100) for key in SCORES),
    Column('parameters', 'params (M)', 2, 1e-6),
    Column('gflops', 'GFLOPs', 1),
    Column('input', 'input'),
    Column('train_images_per_second', 'train img/s', 2),
    Column('train_peak_mb', 'peak MB', 0),
    Column('latency_ms', 'latency ms', 0),
    Column('seconds', 'train s', 0),
    Column('diverged', 'diverged'),
    Column('failed', 'failed'),
)


@dataclass(frozen=True)
class Table:
    """What `benchmark.json` holds.

    Attributes:
        scored_on: The split that AP is of, in words, if any row has one.
        equal, differing: See `aspects.compare`.
    """

    device: str
    torch: str
    scored_on: str | None
    seeds: list[int]
    equal: list[str]
    differing: dict[str, list[str]]
    rows: list[Row]

    @property
    def columns(self) -> list[Column]:
        """Those that some row has."""
        return [each for each in _COLUMNS if any(each.key in row for row in self.rows)]

    def cells(self) -> list[list[str]]:
        """The titles, and then each row."""
        lines = [[column.text(row) for column in self.columns] for row in self.rows]
        return [[column.title for column in self.columns], *lines]

    def notes(self) -> list[str]:
        """Sentences on how the figures were made."""
        notes = []
        if self.scored_on:
            seeds = ', '.join(map(str, self.seeds))
            how = f': the mean ± standard deviation of seeds {seeds}' if self.seeds[1:] else ''
            notes.append(f'AP is on {self.scored_on}{how}.')
        if len(self.rows) > 1 and self.equal:
            notes.append(f'Equal in all rows: {", ".join(self.equal)}.')
        if self.differing:
            aspects = (
                aspect if len(names) == len(self.rows) - 1 else f'{aspect} ({"; ".join(names)})'
                for aspect, names in self.differing.items()
            )
            notes.append(f'Not as in the first row: {", ".join(aspects)}.')
        return [*notes, f'On {self.device}, with torch {self.torch}.']

    def failures(self) -> list[str]:
        """Why each row failed."""
        return [failure for row in self.rows for failure in failures_of(row)]


def failures_of(row: Row) -> list[str]:
    """A sentence for each stage that failed."""
    return [f'{row["name"]} failed at {at}: {why}' for at, why in row.get('errors', {}).items()]
