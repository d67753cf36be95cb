"""Putting corrected labels in place of an image's own."""

from dataclasses import replace
from functools import reduce

import numpy as np

from retina_plugin.data.images.sketches import keys_of, nearest, unlikeness
from retina_plugin.data.labels.findings import Findings
from retina_plugin.data.labels.layout import ALL
from retina_plugin.data.labels.records import Boxes, Split, followed_by, stacked
from retina_plugin.data.labels.splits import real_paths

_CANDIDATES = 4  # Frames of a video can be too alike for their sketches to tell apart.


def corrected(splits: dict[str, Split], fixes: Split, findings: Findings) -> dict[str, Split]:
    """Joined `splits` with the labels of `fixes`, whose other images are added to training."""
    every = reduce(followed_by, splits.values())
    fix_of = _same_pictures(every, fixes)
    new = ~np.isin(keys_of(fixes.sketches), keys_of(fixes.sketches[list(fix_of.values())]))
    findings.add_many('added_image', 'train', new.sum(), fixes.images.path[new])
    result = {}
    for name, split in splits.items():
        rows = np.array([fix_of.get(path, -1) for path in real_paths(split)], np.int64)
        if name != ALL:
            paths = split.images.path[rows >= 0]
            findings.add_many('corrected_image', name, len(paths), paths)
        result[name] = _relabelled(split, rows, fixes)
        if name in ('train', ALL):
            result[name] = followed_by(result[name], fixes.keep_images(new))
    return result


def _same_pictures(ours: Split, fixes: Split) -> dict[str, int]:
    """The row of `fixes` for each of our files that it holds, under any name or size."""
    paths, fixed = real_paths(ours), real_paths(fixes)
    row_of = {path: row for row, path in enumerate(fixed)}
    fix_of = {path: row_of[path] for path in paths if path in row_of}
    others = np.flatnonzero([path not in fix_of for path in fixed])
    if not len(others):
        return fix_of
    keys = keys_of(ours.sketches)
    distinct = np.unique(keys, return_index=True)[1]
    _, near = nearest(fixes.sketches[others], ours.sketches[distinct], _CANDIDATES)

    def file(split: Split, row: int) -> tuple[str, tuple[int, int]]:
        return split.images.path[row], tuple(split.images.size[row].tolist())

    pairs = sorted(
        (unlikeness(*file(ours, row), *file(fixes, fix)), fix, row)
        for fix, places in zip(others.tolist(), near)
        for row in distinct[places[places >= 0]].tolist()
    )
    chosen: dict[bytes, int] = {}
    used = set()
    for gap, fix, row in pairs:
        if gap <= 1 and fix not in used and keys[row] not in chosen and paths[row] not in fix_of:
            chosen[keys[row]] = fix
            used.add(fix)
    return {path: chosen[key] for path, key in zip(paths, keys) if key in chosen} | fix_of


def _relabelled(split: Split, rows: np.ndarray, fixes: Split) -> Split:
    """Each image whose entry of `rows` is not -1 has the boxes of that one of `fixes`."""
    images = np.flatnonzero(rows >= 0)
    if not len(images):
        return split
    taken = np.concatenate([np.r_[fixes.rows_of(row)] for row in rows[images]])
    new = {name: column[taken] for name, column in vars(fixes.boxes).items()}
    new['image'] = np.repeat(images, np.diff(fixes.starts)[rows[images]])
    scale = split.images.size[new['image']] / fixes.images.size[rows[new['image']]]
    new.update(xyxy=new['xyxy'] * np.tile(scale, 2), area=new['area'] * scale.prod(axis=1))
    boxes = stacked([split.keep_boxes(rows[split.boxes.image] < 0).boxes, Boxes(**new)])
    order = np.argsort(boxes['image'], kind='stable')
    described = {name: getattr(split.images, name).copy() for name in ('source', 'labelled')}
    for name, column in described.items():
        column[images] = getattr(fixes.images, name)[rows[images]]
    return replace(
        split,
        images=replace(split.images, **described),
        boxes=Boxes(**{name: column[order] for name, column in boxes.items()}),
    )
