"""Checks that are too slow, or too much a matter of judgement, to run before every training."""

from itertools import combinations

import numpy as np

from retina_plugin.data.labels.copies import leaks
from retina_plugin.data.labels.findings import Findings
from retina_plugin.data.labels.loading import DataSet
from retina_plugin.data.labels.records import Kind, Split, real_paths
from retina_plugin.errors import UserError
from retina_plugin.progress import in_threads
from retina_plugin.runtime.images.input import Input
from retina_plugin.runtime.images.raster import open_raster

_OVERVIEW = 1024  # Pixels.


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
        f'{split.images.path[row]} has {counts[row]:,}; the cap is {max_per_img}' for row in rows
    )
    findings.add_many('crowded_image', name, len(rows), examples)


def note_copied_images(data: DataSet, findings: Findings, reading: Input | None = None) -> None:
    """Decode every image, and note those that show the same picture as one in another split.

    One file in two splits is a quick check. An image that can't be decoded is an error, as it
    would stop training.
    """
    # A 'test' that is not given is another name for all the images.
    names = ('train', 'val', 'test') if 'test' in data.given else ('train', 'val')
    splits = {name: data.splits[name] for name in names if name in data.splits}
    for name, split in splits.items():
        _note_undecodable(split, name, reading, findings)
    for (first, theirs), (second, ours) in combinations(splits.items(), 2):
        listed = set(real_paths(theirs))
        paths = real_paths(ours)
        for row, original in dict(leaks(ours, theirs).tolist()).items():
            if paths[row] not in listed:
                example = f'{paths[row]} is a copy of {theirs.images.path[original]} in {first}'
                findings.add('shared_image', second, example)


def _note_undecodable(split: Split, name: str, reading: Input | None, findings: Findings) -> None:
    def trouble(row: int) -> str | None:
        try:
            overview(split, row, _OVERVIEW, reading)
        except UserError as error:
            return str(error)
        return None

    for found in filter(None, in_threads(f'Decoding {name} images', trouble, range(len(split)), 4)):
        findings.add('cannot_train', None, found)


def overview(split: Split, row: int, longest: int, reading: Input | None) -> np.ndarray:
    """A reduced RGB copy of an image, which is not read whole if it is a large TIFF."""
    width, height = split.images.size[row].tolist()
    return open_raster(split.images.path[row], reading, (width, height)).overview(longest)
