"""Joining what is found in an image's overlapping tiles.

Plain NMS can't do it. A tile that cuts an object sees a fragment, whose IoU with the whole box is
low, and an object wider than the overlap is whole in no tile. So two tiles' boxes are compared only
within the part of the image that both tiles see.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from retina_plugin.runtime.boxes import Boxes

SAME_PART = 0.5  # IoU, within what both tiles see.
# Boxes of two classes are one object above this IoU. A rider and a bicycle overlap less.
SAME_OBJECT = 0.7
_STRIP = 256  # Boxes compared at once.
_EDGE = 0.02  # A box is taken as cut within this share of a tile's size from its edge.


def merge(tiles: Sequence[Boxes], windows: np.ndarray) -> Boxes:
    """One box for each object and class, best first, in the image's pixels, from each tile's."""
    owner = np.repeat(np.arange(len(tiles)), [len(tile) for tile in tiles])
    columns = zip(*((tile.boxes, tile.scores, tile.labels) for tile in tiles))
    boxes, scores, labels = map(np.concatenate, columns)
    boxes = boxes + windows[owner][:, [0, 1, 0, 1]]
    found = Boxes(boxes, scores, labels)
    interiors = _interiors(windows)
    whole = _within(boxes, interiors[owner])
    objects = groups(_links(found, owner, windows), owner, np.flatnonzero(~whole))
    kept = np.ones(len(boxes), bool)
    if objects:
        rows = np.fromiter(itertools.chain.from_iterable(objects), int)
        sizes = np.array([len(members) for members in objects])
        leaders, joined = _joined(found.select(rows), sizes, owner[rows], interiors)
        kept[rows] = False
        kept[rows[leaders]] = True
        boxes[rows[leaders]] = joined
    capped = any(tile.capped for tile in tiles)
    return Boxes(boxes.astype(np.float32), scores, labels, capped=capped).select(kept).best_first()


def _joined(
    parts: Boxes, sizes: np.ndarray, owner: np.ndarray, interiors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The row that stands for each object and class, and its (N, 4) box.

    That is the mean of its whole boxes, weighted by score, or else the extent of all its parts.

    Args:
        parts: Each object's boxes in turn, and `sizes` has how many each has.
    """
    object_of = np.repeat(np.arange(len(sizes)), sizes)
    first_parts = np.cumsum(sizes) - sizes
    # Parts that were taken for different classes each get all of the object.
    top_left = np.minimum.reduceat(parts.boxes[:, :2], first_parts)
    bottom_right = np.maximum.reduceat(parts.boxes[:, 2:], first_parts)
    extent = np.c_[top_left, bottom_right][object_of]
    whole = _within(parts.boxes, interiors[owner])

    order = np.lexsort((-parts.scores, ~whole, parts.labels, object_of))
    keys = np.c_[object_of, parts.labels][order]
    starts = np.flatnonzero(np.diff(keys, axis=0, prepend=-1).any(axis=1))
    leaders = order[starts]

    def total(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values[order], starts, dtype=float)

    boxes = extent[leaders]
    is_whole = whole[leaders]
    weights = (parts.scores * whole)[:, None]
    boxes[is_whole] = total(parts.boxes * weights)[is_whole] / total(weights)[is_whole]

    # Fragments are no object if another tile had all of them in view, and found none there.
    own_views = total(_within(extent, interiors[owner]))
    stays = is_whole.copy()
    stays[~is_whole] = _count_holding(boxes[~is_whole], interiors) == own_views[~is_whole]
    return leaders[stays], boxes[stays]


def _count_holding(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """(N,) how many of the regions each box lies within."""
    counts = np.zeros(len(boxes), int)
    for rows, near in _strips(boxes, regions):
        counts[rows] = _within(boxes[rows, None], regions[near]).sum(axis=1)
    return counts


def same_object(nms: Mapping[str, Any], multi_label: bool = False) -> float:
    """The IoU above which boxes of two classes are one object, for a `test_cfg.nms`."""
    iou = nms.get('iou_threshold', 0)
    if nms.get('class_agnostic') and nms.get('type') != 'soft_nms':
        return iou
    return 1.0 if multi_label else max(SAME_OBJECT, iou)


def best_class_only(found: Boxes, iou: float, hiding: np.ndarray | None = None) -> np.ndarray:
    """(N,) False for each box that overlaps an earlier kept one of another class by over `iou`.

    Args:
        hiding: (N,) bool, the only boxes that can hide another.
    """
    labels = found.labels
    kept = np.ones(len(found), bool)
    if iou >= 1 or (labels == labels[:1]).all():
        return kept
    rows = np.flatnonzero(kept if hiding is None else hiding)
    winners, losers, _ = overlaps(found.boxes[rows], found.boxes, iou)
    winners = rows[winners]
    rivals = (labels[winners] != labels[losers]) & (winners < losers)
    for winner, loser in zip(winners[rivals].tolist(), losers[rivals].tolist()):
        kept[loser] &= not kept[winner]
    return kept


def overlaps(first: np.ndarray, second: np.ndarray, iou: float) -> tuple[np.ndarray, ...]:
    """The pairs of (N, 4) and (M, 4) boxes with an IoU over `iou`: both rows, in order, and it."""
    parts = [(np.empty(0, int), np.empty(0, int), np.empty(0, np.float32))]
    for rows, near in _strips(first, second):
        table = pairwise_iou(first[rows], second[near])
        i, j = np.nonzero(table > iou)
        parts.append((rows[i], near[j], table[i, j]))
    columns = list(map(np.concatenate, zip(*parts)))
    order = np.lexsort((columns[1], columns[0]))
    return tuple(column[order] for column in columns)


def pairwise_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The (N, M) IoU of (N, 4) and (M, 4) boxes. It is NaN for two boxes that have no area."""
    top_left = np.maximum(first[:, None, :2], second[:, :2])
    bottom_right = np.minimum(first[:, None, 2:], second[:, 2:])
    sides = (bottom_right - top_left).clip(min=0)
    intersection = sides[..., 0] * sides[..., 1]
    union = areas(first)[:, None] + areas(second) - intersection
    with np.errstate(invalid='ignore'):
        return intersection / union


def areas(boxes: np.ndarray) -> np.ndarray:
    """(N,) of (N, 4) xyxy boxes."""
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def _strips(first: np.ndarray, second: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some rows of `first`, and those of `second` that they may touch. A crowd's table is huge."""
    order = np.argsort(first[:, 0])
    for start in range(0, len(order), _STRIP):
        rows = order[start : start + _STRIP]
        left, right = first[rows, 0].min(), first[rows, 2].max()
        yield rows, np.flatnonzero((second[:, 2] >= left) & (second[:, 0] <= right))


def _interiors(windows: np.ndarray) -> np.ndarray:
    """The part of each tile where a box is not cut. The image's own edge cuts nothing."""
    inward = np.array([1, 1, -1, -1])
    border = np.r_[windows[:, :2].min(axis=0), windows[:, 2:].max(axis=0)]
    margin = _EDGE * (windows[:, 2:] - windows[:, :2]).max()
    return windows + inward * np.where(windows == border, -np.inf, margin)


def _within(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    fits = (boxes[..., :2] >= regions[..., :2]) & (boxes[..., 2:] <= regions[..., 2:])
    return fits[..., 0] & fits[..., 1]


def _links(found: Boxes, owner: np.ndarray, windows: np.ndarray) -> list[list[int]]:
    """Pairs of rows, from two tiles, that may be one object: those of a class, then the surest."""
    starts = np.searchsorted(owner, np.arange(len(windows) + 1))
    rows = [np.arange(*ends) for ends in itertools.pairwise(starts)]
    pairs = [np.empty((0, 2), int)]
    sureness = [np.empty(0)]
    for tile, own in enumerate(rows):
        low = np.maximum(windows[tile, :2], windows[:tile, :2])
        high = np.minimum(windows[tile, 2:], windows[:tile, 2:])
        for other in np.flatnonzero((low < high).all(axis=1) & bool(len(own))):
            shared = np.tile(low[other], 2), np.tile(high[other], 2)
            mine, my_parts = _parts(found.boxes, own, shared)
            theirs, their_parts = _parts(found.boxes, rows[other], shared)
            i, j, iou = overlaps(my_parts, their_parts, SAME_PART)
            same = found.labels[mine[i]] == found.labels[theirs[j]]
            linked = same | (iou > SAME_OBJECT)
            pairs.append(np.c_[mine[i], theirs[j]][linked])
            sureness.append((iou * found.scores[mine[i]] * found.scores[theirs[j]] + same)[linked])
    return np.concatenate(pairs)[np.argsort(np.concatenate(sureness), kind='stable')[::-1]].tolist()


def _parts(
    boxes: np.ndarray, rows: np.ndarray, shared: tuple[np.ndarray, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The rows whose boxes reach into the shared area, and what they cover of it."""
    parts = boxes[rows].clip(*shared)
    reach = (parts[:, 2:] > parts[:, :2]).all(axis=1)
    return rows[reach], parts[reach]


def groups(links: list[list[int]], owner: np.ndarray, cut: np.ndarray) -> list[list[int]]:
    """Group the rows that are linked or cut. Two boxes that one tile told apart never join."""
    group_of = {row: row for row in itertools.chain(cut.tolist(), *links)}
    members = {row: [row] for row in group_of}
    tile_of = owner.tolist()
    for first, second in links:
        kept = group_of[first]
        joined = group_of[second]
        if kept == joined:
            continue
        tiles = {tile_of[row] for row in members[kept]}
        if tiles.isdisjoint([tile_of[row] for row in members[joined]]):
            for row in members.pop(joined):
                group_of[row] = kept
                members[kept].append(row)
    return list(members.values())
