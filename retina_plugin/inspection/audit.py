"""Checks that are too slow, or too much a matter of judgement, to run before every training."""

import hashlib
import os
from collections import defaultdict

import numpy as np

from retina_plugin.data import DataSet, Split
from retina_plugin.data.findings import Findings
from retina_plugin.data.layout import ALL
from retina_plugin.data.progress import progress
from retina_plugin.data.records import Kind


def note_repeated_boxes(split: Split, name: str, classes: list[str], findings: Findings) -> None:
    """Boxes of one image whose corners are the same to the nearest pixel."""
    boxes = split.boxes
    keys = np.column_stack([boxes.image, boxes.xyxy.round()])
    order = np.lexsort([boxes.label, *keys.T[::-1]])
    same = np.flatnonzero((keys[order[1:]] == keys[order[:-1]]).all(1))
    first, second = order[same], order[same + 1]
    agree = boxes.label[first] == boxes.label[second]
    findings.add_many('duplicate_box', name, agree.sum(), map(split.describe_box, second[agree]))
    conflicts = (
        f'{split.describe_box(b)} is {classes[boxes.label[a]]!r} and {classes[boxes.label[b]]!r}'
        for a, b in zip(first[~agree], second[~agree])
    )
    findings.add_many('conflicting_box', name, (~agree).sum(), conflicts)


def note_crowded_images(split: Split, name: str, max_per_img: int, findings: Findings) -> None:
    counts = split.count_by_image(split.boxes.kind == Kind.OBJECT)
    rows = sorted(np.flatnonzero(counts > max_per_img), key=lambda row: -counts[row])
    examples = (
        f'{split.images.path[row]} has {counts[row]:,}; max_per_img is {max_per_img}'
        for row in rows
    )
    findings.add_many('crowded_image', name, len(rows), examples)


def note_copied_images(data: DataSet, findings: Findings) -> None:
    """Files with the same bytes in two splits. One file listed in both is a quick check."""
    whole = data.given.get(ALL)
    splits = {name: split for name, split in data.splits.items() if split is not whole}
    by_size = defaultdict(list)
    for name, split in splits.items():
        for path in split.images.path:
            by_size[os.path.getsize(path)].append((name, path))
    suspects = [one for group in by_size.values() if len(dict(group)) > 1 for one in group]
    seen: dict[bytes, tuple[str, str]] = {}
    for name, path in progress('Comparing images between splits', suspects):
        with open(path, 'rb') as file:
            first_name, first = seen.setdefault(hashlib.sha256(file.read()).digest(), (name, path))
        if first_name != name and _entry(first) != _entry(path):
            findings.add('shared_image', name, f'{path} is a copy of {first} in {first_name}')


def _entry(path: str) -> tuple[str, str]:
    folder, name = os.path.split(path)
    return os.path.realpath(folder), name
