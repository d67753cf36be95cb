"""How fast a model trains on one device."""

import gc
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from retina_plugin.benchmarking.costs import seconds
from retina_plugin.benchmarking.operations import operations_of
from retina_plugin.benchmarking.steps import Step, busy_seconds

COCO_IMAGES = 118_287
COCO_SIZE = (800, 1344)  # The largest that the main config trains on.
_IN_A_ROW = 5  # On a GPU, where the host may run ahead of the card, as it does in training.


@dataclass(frozen=True)
class Pace:
    """One contender's whole training step, on `batch_size` images of (height, width) `size`.

    Attributes:
        operations: What torch dispatches in a step, views aside.
        idle: The share of the time for which a GPU runs nothing.
        problem: What was raised, if it could not be run.
    """

    contender: str
    precision: str
    batch_size: int
    size: tuple[int, int]
    images_per_second: float | None = None
    operations: int | None = None
    idle: float | None = None
    problem: str | None = None

    def coco_epoch_hours(self) -> float | None:
        """The time of an epoch's steps. That of smaller images is scaled up by their area."""
        if self.images_per_second is None:
            return None
        area_ratio = COCO_SIZE[0] * COCO_SIZE[1] / (self.size[0] * self.size[1])
        return COCO_IMAGES * area_ratio / self.images_per_second / 3600


def timed(pace: Pace, make_step: Callable[[], Step], repeats: int, on_card: bool) -> Pace:
    """The pace with its figures. The step is made and freed here, as it may fill the card."""
    try:
        return _timed(pace, make_step(), repeats, on_card)
    except Exception as fault:  # Most likely, a peer does not fit in memory.
        cause = str(fault).partition('\n')[0].partition('. ')[0]
        return replace(pace, problem=f'{type(fault).__name__}: {cause}')
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def _timed(pace: Pace, step: Step, repeats: int, on_card: bool) -> Pace:
    operations = operations_of(step).total()  # This also warms it up.
    steps = _IN_A_ROW if on_card else 1
    run = partial(_repeat, step, steps)
    spent = statistics.median(seconds(run) for _ in range(repeats))
    # The profiler slows the host, so the card's work is set against the time without it.
    busy = busy_seconds(run) if on_card else None
    return replace(
        pace,
        images_per_second=pace.batch_size * steps / spent,
        operations=operations,
        idle=None if busy is None else max(0.0, 1 - busy / spent),
    )


def _repeat(step: Step, times: int) -> None:
    for _ in range(times):
        step()
