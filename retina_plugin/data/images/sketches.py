"""Knowing a picture again after it has been renamed, resized or saved in another format.

A sketch is the 24 broadest patterns of light and dark in a picture. That is enough to tell it from
others, and far too little to see it. Model files hold sketches, so how one is made must not change.
"""

import os
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from PIL.JpegImagePlugin import JpegImageFile
from scipy.spatial import KDTree

from retina_plugin.errors import UserError
from retina_plugin.progress import in_threads
from retina_plugin.runtime.images.decoders import open_file
from retina_plugin.runtime.images.values import Samples, Size, turned

LENGTH = 24
_CELLS, _WAVES = 32, 5
_UNKNOWN = np.full(LENGTH, np.nan, '<f2').tobytes()
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_STRIPE = 2_000_000  # Pixels that are reduced at once.
_READ_WHOLE = 64_000_000  # Pixels. Of a larger image, a patch of each cell is read.
_PATCH, _PATCHES = 64, 16
# How far resizing and JPEG move a sketch: a share of its length, and some grey levels.
_DRIFT, _LEAST_DRIFT = 0.045, 0.25
# A copy is this much nearer than any other picture is. A video's next frame is not.
_CLEAR = 0.3
# Grey levels by which a cell of a copy differs, if it was only saved again and if it was resized.
_RESAVED, _RESIZED = 10, 40


def sketches_of(paths: Iterable[str], sizes: np.ndarray) -> np.ndarray:
    """(N, LENGTH) float16, for files of (N, 2) declared sizes.

    A picture that can't be decoded, or is all of one shade, has NaN, and is a copy of no other.
    """
    jobs = list(zip(paths, map(tuple, sizes.tolist())))
    found = in_threads('Looking at images', lambda job: _sketch_now(*job), jobs, 8)
    return np.frombuffer(b''.join(found), '<f2').reshape(-1, LENGTH)


def _sketch_now(path: str, declared: Size) -> bytes:
    try:
        status = os.stat(path)
        return _sketch(path, declared, status.st_size, status.st_mtime_ns)
    except (OSError, UserError, ValueError):  # Whatever reads the pixels says what is wrong.
        return _UNKNOWN


@lru_cache(1 << 21)
def _sketch(path: str, declared: Size, *stamp: int) -> bytes:
    cells = _cells(path, declared, _CELLS)
    if np.ptp(cells) < 0.01:
        return _UNKNOWN
    waves = cv2.dct(cells)[:_WAVES, :_WAVES].ravel()[:LENGTH] / len(cells)
    waves[0] /= 8  # Decoders and JPEG's rounding shift the mean most.
    return waves.astype('<f2').tobytes()


def _cells(path: str, declared: Size, side: int) -> np.ndarray:
    """The mean grey of `side` x `side` cells of the upright picture, on a scale of 0 to 255."""
    with open_file(path) as image:
        cells = _of_jpeg(path, side)
        if cells is None:
            cells = _of_samples(image.samples(1), side)
        if image.header.deep:
            cells *= 128 / (np.sqrt(np.square(cells).mean()) or 1)
        return np.ascontiguousarray(turned(cells, image.header.orientation_for(declared)))


def _of_jpeg(path: str, side: int) -> np.ndarray | None:
    """A JPEG gives up a small grey copy for a fraction of the cost of its pixels."""
    try:
        with JpegImageFile(path) as image:
            _, (_, _, width, height) = image.draft('L', (side * 7 // 4,) * 2)  # type: ignore[misc]
            grey = np.asarray(image.convert('L'), np.float32)
    except SyntaxError:  # It is in another format.
        return None
    return _shares(height, side) @ grey @ _shares(width, side).T


def _of_samples(samples: Samples, side: int) -> np.ndarray:
    height, width = samples.shape[:2]

    def grey(x1: Any, y1: Any, x2: Any, y2: Any) -> np.ndarray:
        values, no_data = samples.read((x1, y1, min(x2, width), min(y2, height)))
        values = np.nan_to_num(values[..., :3].astype(np.float32), posinf=0, neginf=0)
        shade = values @ _LUMA if samples.colours >= 3 else values[..., 0]
        return shade if no_data is None else np.where(no_data, 0, shade)

    if width * height > _READ_WHOLE:
        xs, ys = (
            (np.arange(_PATCHES) * 2 + 1) * each // (2 * _PATCHES) for each in (width, height)
        )
        return np.array(
            [[grey(x, y, x + _PATCH, y + _PATCH).mean() for x in xs] for y in ys], float
        )
    across, step = _shares(width, side).T, max(_STRIPE // width, 1)
    rows = [grey(0, top, width, top + step) @ across for top in range(0, height, step)]
    return _shares(height, side) @ np.concatenate(rows)


@lru_cache(64)
def _shares(extent: float, side: int) -> np.ndarray:
    """(side, pixels) how much of each cell each pixel is. The last pixel may be a part of one."""
    before = np.linspace(0, extent, side + 1)[:, None] - np.arange(np.ceil(extent))
    return np.diff(before.clip(0, 1), axis=0) * (side / extent)


def keys_of(sketches: np.ndarray) -> np.ndarray:
    """(N,) values that are equal where the sketches are."""
    return np.ascontiguousarray(sketches).view(f'S{2 * LENGTH}').ravel()


def twins(ours: np.ndarray, theirs: np.ndarray, among: np.ndarray | None = None) -> np.ndarray:
    """(N,) the row of `theirs` that shows the same picture as each of `ours`, or -1.

    Args:
        among: A mask of those of `theirs` that an inexact copy is compared with.
    """
    usable = np.isfinite(theirs).all(axis=1)
    row_of = dict(zip(keys_of(theirs[usable]).tolist(), np.flatnonzero(usable).tolist()))
    found = np.array([row_of.get(key, -1) for key in keys_of(ours).tolist()], np.int64)
    rest = np.flatnonzero((found < 0) & np.isfinite(ours).all(axis=1))
    known = np.array([row for row in row_of.values() if among is None or among[row]], np.int64)
    if len(rest) and len(known):
        _, first, back = np.unique(keys_of(ours[rest]), return_index=True, return_inverse=True)
        found[rest] = np.r_[known, -1][_clearly_nearest(ours[rest[first]], theirs[known])][back]
    return found


def _clearly_nearest(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    distances, rows = nearest(ours, theirs, 1)
    close = np.flatnonzero(rows[:, 0] >= 0)
    trees = KDTree(theirs), KDTree(ours)
    for row in close:
        reach = distances[row, 0] / _CLEAR
        # Each tree has one within reach: the twin, and the picture itself.
        if any(tree.query_ball_point(ours[row], reach, return_length=True) > 1 for tree in trees):
            rows[row] = -1
    return rows[:, 0]


def nearest(ours: np.ndarray, theirs: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """(N, count) distances and rows of the nearest that could be copies. Other rows are -1."""
    usable = np.flatnonzero(np.isfinite(theirs).all(axis=1))
    tree, ranks = KDTree(theirs[usable]), range(1, count + 1)
    distances, rows = np.full((len(ours), count), np.inf), np.full((len(ours), count), -1)
    for row in np.flatnonzero(np.isfinite(ours).all(axis=1)):
        drift = _DRIFT * np.linalg.norm(ours[row, 1:].astype(float)) + _LEAST_DRIFT
        distances[row], rows[row] = tree.query(ours[row], ranks, distance_upper_bound=drift)
    return distances, np.r_[usable, -1][rows]


def unlikeness(first: str, first_size: Size, second: str, second_size: Size) -> float:
    """How much two files differ in fine detail. Up to 1, they show the same picture."""
    side = int(np.clip(min(*first_size, *second_size) // 4, 1, 128))
    ours, theirs = _cells(first, first_size, side), _cells(second, second_size, side)
    if ours.shape != theirs.shape:
        return np.inf
    return np.abs(ours - theirs).max() / (_RESAVED if first_size == second_size else _RESIZED)
