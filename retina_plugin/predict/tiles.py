"""Cutting a large image into overlapping tiles, and joining what is found in them.

Plain NMS can't do the joining. A tile that cuts an object sees a fragment, whose IoU with the whole
box is low, and an object wider than the overlap is whole in no tile. So two tiles' boxes are
compared only within the part of the image that both tiles see.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torchvision.ops import box_iou

from retina_plugin.predict.detections import Detections

_SAME_OBJECT = 0.5  # IoU, within what both tiles see.
_EDGE = 0.02  # A box is taken as cut within this share of a tile's size from its edge.


def tile_windows(width: int, height: int, size: int, overlap: int) -> np.ndarray:
    """(T, 4) xyxy tiles, evenly spread, each sharing `overlap` pixels or more with the next."""
    columns, rows = (_spans(length, size, overlap) for length in (width, height))
    return np.array([(x1, y1, x2, y2) for y1, y2 in rows for x1, x2 in columns])


def _spans(length: int, size: int, overlap: int) -> list[tuple[int, int]]:
    if length <= size:
        return [(0, length)]
    steps = math.ceil((length - size) / (size - overlap))
    starts = (step * (length - size) // steps for step in range(steps + 1))
    return [(start, start + size) for start in starts]


def merge_tiles(
    tiles: Sequence[Detections], windows: np.ndarray, class_agnostic: bool = False
) -> Detections:
    """One box for each object, in the image's pixels, from each tile's boxes in its own."""
    owner = np.repeat(np.arange(len(tiles)), [len(each) for each in tiles])
    found = Detections(
        boxes=np.concatenate([each.boxes for each in tiles]) + windows[owner][:, [0, 1, 0, 1]],
        scores=np.concatenate([each.scores for each in tiles]),
        labels=np.concatenate([each.labels for each in tiles]),
    )
    interiors = _interiors(windows)
    whole = _within(found.boxes, interiors[owner])
    boxes, leaders = [], []
    for group in _groups(_links(found, owner, windows, class_agnostic), owner):
        if seen_whole := [row for row in group if whole[row]]:
            group = seen_whole
            box = np.average(found.boxes[group], axis=0, weights=found.scores[group])
        else:
            box = np.r_[found.boxes[group, :2].min(axis=0), found.boxes[group, 2:].max(axis=0)]
            if np.delete(_within(box, interiors), owner[group]).any():
                continue  # Another tile had all of this in view, and found no such object.
        boxes.append(box)
        leaders.append(max(group, key=found.scores.__getitem__))
    merged = Detections(
        boxes=np.array(boxes, dtype=np.float32).reshape(-1, 4),
        scores=found.scores[leaders],
        labels=found.labels[leaders],
        classes=tiles[0].classes,
        capped=any(each.capped for each in tiles),
    )
    return merged.select(np.argsort(-merged.scores, kind='stable'))


def _interiors(windows: np.ndarray) -> np.ndarray:
    """The part of each tile where a box is not cut. The image's own edge cuts nothing."""
    inward = np.array([1, 1, -1, -1])
    border = np.r_[0, 0, windows[:, 2:].max(axis=0)]
    margin = _EDGE * (windows[:, 2:] - windows[:, :2]).max()
    return windows + inward * np.where(windows == border, -np.inf, margin)


def _within(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    fits = (boxes[..., :2] >= regions[..., :2]) & (boxes[..., 2:] <= regions[..., 2:])
    return fits[..., 0] & fits[..., 1]


def _links(
    found: Detections, owner: np.ndarray, windows: np.ndarray, class_agnostic: bool
) -> list[tuple[int, int]]:
    """Pairs of rows, from two tiles, that may be one object. The surest come first."""
    starts = np.searchsorted(owner, np.arange(len(windows) + 1))
    rows = [np.arange(*ends) for ends in itertools.pairwise(starts)]
    links: list[tuple[float, int, int]] = []
    for tile, mine in enumerate(rows):
        low = np.maximum(windows[tile, :2], windows[:tile, :2])
        high = np.minimum(windows[tile, 2:], windows[:tile, 2:])
        for other in np.flatnonzero((low < high).all(axis=1)):
            theirs, shared = rows[other], (np.tile(low[other], 2), np.tile(high[other], 2))
            clipped = (torch.from_numpy(found.boxes[each].clip(*shared)) for each in (mine, theirs))
            iou = box_iou(*clipped).nan_to_num().numpy()
            alike = class_agnostic | (found.labels[mine, None] == found.labels[theirs])
            i, j = np.nonzero((iou > _SAME_OBJECT) & alike)
            sureness = iou[i, j] * found.scores[mine[i]] * found.scores[theirs[j]]
            links += zip(sureness.tolist(), mine[i].tolist(), theirs[j].tolist())
    return [(first, second) for _, first, second in sorted(links, reverse=True)]


def _groups(links: list[tuple[int, int]], owner: np.ndarray) -> list[list[int]]:
    """Join linked rows. Two boxes that one tile told apart are never joined."""
    members = {row: [row] for row in range(len(owner))}
    group_of = list(members)
    for first, second in links:
        kept, joined = group_of[first], group_of[second]
        if set(owner[members[kept]]).isdisjoint(owner[members[joined]]):
            for row in members.pop(joined):
                group_of[row] = kept
                members[kept].append(row)
    return list(members.values())
