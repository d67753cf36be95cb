"""Putting corrected labels in place of an image's own."""

from dataclasses import replace
from functools import reduce

import numpy as np

from retina_plugin.data.labels.copies import all_copies
from retina_plugin.data.labels.findings import Findings
from retina_plugin.data.labels.layout import ALL
from retina_plugin.data.labels.records import Boxes, Split, followed_by, real_paths, stacked


def corrected(splits: dict[str, Split], fixes: Split, findings: Findings) -> dict[str, Split]:
    """Joined `splits` with the labels of `fixes`, whose other images are added to training."""
    every = reduce(followed_by, splits.values())
    fix_of, new = _same_pictures(every, fixes)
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


def _same_pictures(ours: Split, fixes: Split) -> tuple[dict[str, int], np.ndarray]:
    """The row of `fixes` for each of our files that it has a copy of, and a mask of the rest."""
    paths = real_paths(ours)
    fixed_paths = real_paths(fixes)
    row_of = {path: row for row, path in enumerate(fixed_paths)}
    by_path = {path: row_of[path] for path in paths if path in row_of}
    new = np.array([path not in by_path for path in fixed_paths], bool)
    if not new.any():
        return by_path, new
    pairs = all_copies(fixes.keep_images(new), ours, relabelled=True)
    rows = np.flatnonzero(new)[pairs[:, 0]]
    new[rows] = False
    by_pixels = {paths[image]: row for row, image in zip(rows.tolist(), pairs[:, 1].tolist())}
    return by_pixels | by_path, new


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
