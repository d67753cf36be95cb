"""How fast each contender trains on one device."""

import statistics
from dataclasses import dataclass
from functools import partial

from retina_plugin.benchmarking.costs import seconds
from retina_plugin.benchmarking.operations import operations_of
from retina_plugin.benchmarking.steps import Step, busy_seconds

_IN_A_ROW = 5  # On a GPU, where the host may run ahead of the card, as it does in training.


@dataclass(frozen=True)
class Pace:
    """One contender's whole training step.

    Attributes:
        operations: What torch dispatches in a step, views aside.
        idle: The share of the time for which a GPU runs nothing.
        problem: What was raised, if it could not be run.
    """

    contender: str
    precision: str
    images_per_second: float | None = None
    operations: int | None = None
    idle: float | None = None
    problem: str | None = None


def paces(
    steps: dict[str, Step], images: int, precision: str, repeats: int, on_card: bool
) -> list[Pace]:
    """Time steps of that many images. Contenders take turns, so a busy moment hits them alike."""
    counts, found, in_a_row = {}, {}, _IN_A_ROW if on_card else 1
    for name, step in steps.items():
        try:
            if on_card:
                _repeat(step, 2)  # A replayed step is recorded on a shape's second batch.
            counts[name] = operations_of(step).total()
        except Exception as fault:  # Most likely, a peer does not fit in memory.
            found[name] = Pace(name, precision, problem=f'{type(fault).__name__}: {fault}')
    runs = {name: partial(_repeat, steps[name], in_a_row) for name in counts}
    turns = [[seconds(run) for run in runs.values()] for _ in range(repeats)]
    for (name, run), spent in zip(runs.items(), map(statistics.median, zip(*turns))):
        # The profiler slows the host, so the card's work is set against the time without it.
        busy = busy_seconds(run) if on_card else None
        idle = None if busy is None else max(0.0, 1 - busy / spent)
        found[name] = Pace(name, precision, images * in_a_row / spent, counts[name], idle)
    return [found[name] for name in steps]


def _repeat(step: Step, times: int) -> None:
    for _ in range(times):
        step()
