"""Where the windows on a large image go, and what becomes of the boxes that they cut."""

from typing import Any

import numpy as np

from retina_plugin.data.labels.holding_out import VALIDATION_SHARE
from retina_plugin.data.labels.records import Kind
from retina_plugin.runtime.images.values import Window

SLIVER = 0.3  # A box with less than this share of its area in a window is ignored there.
ROOM = 1.25  # An object is too large for a window when its longer side is over this many of it.
SMALLEST = 8  # Pixels, the finest stride. An object with a shorter side under this is too small.


def training_grid(sizes: np.ndarray, tile: int) -> np.ndarray:
    """The columns and rows of cells for (..., 2) widths and heights.

    A cell is smaller than a tile, so that its window can lie somewhere else in each epoch.
    """
    return np.where(np.asarray(sizes) <= tile, 1, -(-np.asarray(sizes) // (tile - tile // 8)))


def count_windows(sizes: np.ndarray, tile: int) -> int:
    """The samples in an epoch, for images of (N, 2) widths and heights."""
    return int(training_grid(sizes, tile).prod(axis=-1).sum())


def training_window(region: Window, tile: int, cell: int) -> Window:
    """A window in `region` that holds all of a cell, placed by NumPy's global random stream."""
    corner, size = np.array(region[:2]), np.subtract(region[2:], region[:2])
    grid, side = training_grid(size, tile), np.minimum(size, tile)
    place = np.array([cell % grid[0], cell // grid[0]])
    first, last = (place + 1) * size // grid - side, place * size // grid
    start = corner + np.random.randint(first, last + 1).clip(0, size - side)
    x1, y1, x2, y2 = np.r_[start, start + side].tolist()
    return x1, y1, x2, y2


def window_around(box: np.ndarray | None, region: Window, side: int) -> Window:
    """A random window in `region` that holds as much of an xyxy box as it can, or lies anywhere."""
    sides = np.minimum(np.subtract(region[2:], region[:2]), side)
    first = np.array(region[:2])
    last = region[2:] - sides
    if box is not None:
        first, last = np.sort([box[2:] - sides, box[:2]], axis=0).clip(first, last)
    start = np.random.uniform(first, last).round().astype(int)
    x1, y1, x2, y2 = np.r_[start, start + sides].tolist()
    return x1, y1, x2, y2


def boxes_of(instances: list[dict[str, Any]]) -> np.ndarray:
    """(N, 4) xyxy."""
    return np.array([one['bbox'] for one in instances], dtype=np.float64).reshape(-1, 4)


def visible(boxes: np.ndarray, window: Window) -> tuple[np.ndarray, np.ndarray]:
    """(N, 4) boxes cut to a window, and the share of each one's area that is left."""
    cut = boxes.clip(window[:2] * 2, window[2:] * 2)
    seen, whole = ((one[:, 2:] - one[:, :2]).prod(axis=1) for one in (cut, boxes))
    return cut, seen / np.where(whole > 0, whole, 1)


def instances_in(
    window: Window, instances: list[dict[str, Any]], boxes: np.ndarray, *, moved: bool = True
) -> list[dict[str, Any]]:
    """What a window shows of an image's instances, in its own pixels if `moved`.

    One that is cut has the share that is left as `visible`, for whatever cuts it again.

    Args:
        boxes: Those of `instances`, cut to the image: its own edge makes no slivers.
    """
    cut, shares = visible(boxes, window)
    shown = []
    for row in np.flatnonzero(shares > 0):
        one = {**instances[row], 'bbox': (cut[row] - (window[:2] * 2 if moved else 0)).tolist()}
        if shares[row] < 1:
            sides, share = cut[row, 2:] - cut[row, :2], float(shares[row]) * one.get('visible', 1)
            ignored = one['ignore_flag'] or sides.min() < 1 or share < SLIVER
            one.update(area=float(sides.prod()), visible=share, ignore_flag=int(ignored))
        shown.append(one)
    return shown


def split_by_area(width: int, height: int, boxes: np.ndarray) -> dict[str, Window]:
    """One image's 'train' and 'val' parts. The last fifth of its objects, lengthwise, are val."""
    axis = int(height > width)
    centres = np.sort((boxes[:, axis] + boxes[:, axis + 2]) / 2)
    kept = len(centres) - max(round(VALIDATION_SHARE * len(centres)), 1)
    line = int(np.clip(centres[kept - 1 : kept + 1].mean().round(), 1, max(width, height) - 1))
    return cut_at(width, height, line / max(width, height))


def cut_at(width: int, height: int, share: float) -> dict[str, Window]:
    """Those parts, if 'train' has this share of the longer side."""
    line = round(share * max(width, height))
    if height > width:
        return dict(train=(0, 0, width, line), val=(0, line, width, height))
    return dict(train=(0, 0, line, height), val=(line, 0, width, height))


def images_to_split(data: Any) -> list[str]:
    """The images of a `DataSet` to split by area, as it has no other objects to validate on.

    They are those that hold all the objects of a set with no validation split of its own.
    """
    val, paths = data.splits.get('val'), []
    if val and (val.boxes.kind == Kind.OBJECT).any():
        return []
    for part in data.parts:
        if part.seeded_from and not (part.model_labelled and len(data.parts) > 1):
            split = part.given[part.seeded_from]
            owners = split.boxes.image[split.boxes.kind == Kind.OBJECT]
            if len(owners) > 1 and owners[0] == owners[-1]:
                paths.append(split.images.path[owners[0]])
    return paths
