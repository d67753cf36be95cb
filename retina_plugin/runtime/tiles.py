"""The grid of tiles that a large image is predicted by."""

import math

import numpy as np


def tile_windows(width: int, height: int, size: int, overlap: int | None = None) -> np.ndarray:
    """(T, 4) xyxy tiles, evenly spread, each sharing `overlap` pixels or more with the next.

    By default that is a quarter of `size`.
    """
    step = size - (size // 4 if overlap is None else overlap)
    columns, rows = (_spans(length, size, step) for length in (width, height))
    return np.array([(x1, y1, x2, y2) for y1, y2 in rows for x1, x2 in columns])


def _spans(length: int, size: int, longest_step: int) -> list[tuple[int, int]]:
    if length <= size:
        return [(0, length)]
    steps = math.ceil((length - size) / longest_step)
    starts = (step * (length - size) // steps for step in range(steps + 1))
    return [(start, start + size) for start in starts]
