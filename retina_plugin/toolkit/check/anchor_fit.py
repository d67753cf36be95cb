"""Anchor scales and ratios that suit a set of boxes."""

from dataclasses import dataclass

import numpy as np
from mmdet.models.task_modules import AnchorGenerator
from scipy.optimize import differential_evolution

_SAMPLE = 1000
_SCALES = (0.5, 16)  # In strides.
_RATIOS = (1 / 20, 20)  # Height over width.
_MARGIN = 0.1  # IoU past the threshold that still counts, as augmentation moves boxes.


@dataclass(frozen=True)
class AnchorShapes:
    """What `AnchorGenerator` calls `scales` and `ratios`."""

    scales: list[float]
    ratios: list[float]

    def as_config(self) -> dict:
        """The keys to merge into an anchor generator's config."""
        return {'octave_base_scale': None, 'scales_per_octave': None, **vars(self)}

    def as_lines(self) -> str:
        """The same, to paste into a config that inherits the one that was checked."""
        keys = ''.join(f'    {key}={value},\n' for key, value in self.as_config().items())
        return f'model = dict(bbox_head=dict(anchor_generator=dict(\n{keys})))'


def best_overlaps(
    boxes: np.ndarray, generator: AnchorGenerator, scales: np.ndarray, ratios: np.ndarray
) -> np.ndarray:
    """(B,) each xyxy box's highest IoU with any anchor on the generator's grids.

    Of one shape's anchors the best is the one nearest the box's centre, so no others are built.
    """
    stretch = np.sqrt(ratios)[:, None]
    shapes = np.stack([(scales / stretch).ravel(), (scales * stretch).ravel()])[:, None]
    sides = (boxes[:, 2:] - boxes[:, :2]).T[..., None]  # (2, B, 1), to go with (2, 1, shapes).
    centres = (boxes[:, 2:] + boxes[:, :2]).T[..., None] / 2
    best = np.zeros(len(boxes))
    for stride, base in zip(generator.strides, generator.base_sizes):
        step, anchor = np.reshape(stride, (2, 1, 1)), shapes * base
        apart = np.abs((centres - generator.center_offset * base + step / 2) % step - step / 2)
        shared = ((sides + anchor) / 2 - apart).clip(0, np.minimum(sides, anchor)).prod(0)
        best = np.maximum(best, (shared / (sides.prod(0) + anchor.prod(0) - shared)).max(1))
    return best


def fit_anchors(
    boxes: np.ndarray, labels: np.ndarray, generator: AnchorGenerator, threshold: float
) -> AnchorShapes:
    """Seeded search for as many scales and ratios as `generator` has, so the head keeps its size.

    Args:
        boxes: (B, 4) xyxy at the network's input.
        labels: (B,) so that a rare class is not given up for a common one.
        generator: Gives the grids and the starting point.
        threshold: The IoU that makes an anchor an object.
    """
    counts = np.bincount(labels)
    weights = 1 / len(labels) + 1 / (counts[labels] * np.count_nonzero(counts))
    boxes = np.random.default_rng(0).choice(boxes, _SAMPLE, p=weights / weights.sum())
    count = len(generator.scales)
    bounds = np.log([_SCALES] * count + [_RATIOS] * len(generator.ratios))
    start = np.log([*generator.scales.tolist(), *generator.ratios.tolist()])

    def shortfall(logs: np.ndarray) -> float:
        overlaps = best_overlaps(boxes, generator, np.exp(logs[:count]), np.exp(logs[count:]))
        return -np.mean((overlaps >= threshold) + np.minimum(overlaps, threshold + _MARGIN))

    start = start.clip(bounds[:, 0] + 1e-6, bounds[:, 1] - 1e-6)
    found = differential_evolution(
        shortfall, bounds, x0=start, seed=0, popsize=6, maxiter=30, tol=1e-4, polish=False
    )
    values = [float(f'{value:.3g}') for value in np.exp(found.x)]
    return AnchorShapes(sorted(values[:count]), sorted(values[count:]))
