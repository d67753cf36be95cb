"""Finding the pictures whose sketches are near one another's. That alone proves no copy.

Pairs are (P, 2) arrays: a row of `ours`, and a row of `theirs`. Both are arrays of fingerprints.
"""

import numpy as np
from scipy.spatial import KDTree

NEIGHBOURS = 4
# How far a harsh copy moves a sketch: a share of its length, and some grey levels.
_DRIFT = 0.045
_LEAST_DRIFT = 0.25
_CLEAR = 0.3  # A copy is this much nearer than any other frame is. A video's next frame is not.
_FRAMES = 2  # With this many look-alikes of its own encoding, an image is one of a camera's frames.
# An exact search tries every frame of a fixed camera, for each of them. So past this many pairs,
# it may miss a neighbour that is not 1 + _SLACK times nearer than one that it gives.
_EXACT_UP_TO = 4_000_000
_SLACK = 8


def distances(ours: np.ndarray, theirs: np.ndarray, field: str = 'sketch') -> np.ndarray:
    """Between fingerprints, row by row, in grey levels."""
    return np.linalg.norm(ours[field].astype(float) - theirs[field], axis=-1)


def look_alike(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Row by row, whether the sketches are near enough for one to be a copy of the other."""
    length = np.linalg.norm(ours['sketch'][..., 1:].astype(float), axis=-1)
    return distances(ours, theirs) <= _DRIFT * length + _LEAST_DRIFT


def look_alikes(ours: np.ndarray, theirs: np.ndarray, count: int = NEIGHBOURS) -> np.ndarray:
    """Pairs of each of `ours` and its `count` nearest look-alikes."""
    pairs = _nearest(ours, theirs, count)
    return pairs[look_alike(ours[pairs[:, 0]], theirs[pairs[:, 1]])]


def _nearest(ours: np.ndarray, theirs: np.ndarray, count: int) -> np.ndarray:
    """Of those in `theirs` that have one sketch, only the first is given."""
    asking = np.flatnonzero(np.isfinite(ours['sketch']).all(axis=1))
    usable = np.flatnonzero(np.isfinite(theirs['sketch']).all(axis=1))
    if not len(asking) or not len(usable):
        return np.empty((0, 2), np.int64)
    points, first = np.unique(theirs['sketch'][usable].astype(float), axis=0, return_index=True)
    ranks = range(1, min(count, len(points)) + 1)
    slack = _SLACK if len(asking) * len(points) > _EXACT_UP_TO else 0
    _, nearest = KDTree(points).query(ours['sketch'][asking].astype(float), ranks, eps=slack)
    return np.column_stack([np.repeat(asking, len(ranks)), usable[first][nearest.ravel()]])


def stand_out(pairs: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """(P,) whether a pair is far nearer than any other frame, on either side, is to them."""
    reach = distances(ours[pairs[:, 0]], theirs[pairs[:, 1]]) / _CLEAR
    our_next, _ = _other_frames(ours, pairs[:, 0])
    their_next, _ = _other_frames(theirs, pairs[:, 1])
    return (our_next > reach) & (their_next > reach)


def are_frames(pictures: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Whether each of these rows is one of a fixed camera's frames."""
    _, alike = _other_frames(pictures, rows)
    return alike >= _FRAMES


def _other_frames(pictures: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For these rows, the distance to the nearest other frame, and how many look alike.

    Another frame has the same encoding and other pixels.
    """
    asked, back = np.unique(rows, return_inverse=True)
    ours = pictures[asked]
    our_rows, their_rows = _nearest(ours, pictures, 2 * NEIGHBOURS).T
    first = ours[our_rows]
    second = pictures[their_rows]
    distance = distances(first, second)
    is_other = (first['digest'] != second['digest']) | (distance > 0)
    is_frame = is_other & (first['encoding'] == second['encoding'])
    nearest = np.full(len(ours), np.inf)
    np.minimum.at(nearest, our_rows[is_frame], distance[is_frame])
    alike = np.bincount(our_rows[is_frame & look_alike(first, second)], minlength=len(ours))
    return nearest[back], alike[back]


def same_keys(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Pairs that link equal keys: each row of either side, with the other's first of its key."""
    shared, our_first, their_first = np.intersect1d(ours, theirs, return_indices=True)
    our_rows = np.flatnonzero(np.isin(ours, shared))
    their_rows = np.flatnonzero(np.isin(theirs, shared))
    forward = np.column_stack([our_rows, their_first[np.searchsorted(shared, ours[our_rows])]])
    backward = np.column_stack([our_first[np.searchsorted(shared, theirs[their_rows])], their_rows])
    return np.unique(np.concatenate([forward, backward]), axis=0)
