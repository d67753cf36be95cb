"""Folders of images that show none of the classes: reading them, and holding some out."""

import hashlib
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from retina_plugin.data.images.fingerprints import sketch_keys
from retina_plugin.data.images.reading import ImageFile, read_all
from retina_plugin.data.labels.copies import all_copies, mask_of
from retina_plugin.data.labels.holding_out import hold_out, scenes_of
from retina_plugin.data.labels.layout import is_image
from retina_plugin.data.labels.records import Split, plain_split
from retina_plugin.errors import UserError
from retina_plugin.runtime.images.decoders import read_header
from retina_plugin.runtime.images.values import DamagedImage, Size
from retina_plugin.runtime.inputs import walk

_SAMPLED_BYTES = 4096


def read_empty(folders: Sequence[str], most: int | None = None) -> tuple[Split, list[str]]:
    """The images in these folders and below, with no boxes, and sentences on any that are left out.

    Args:
        most: Open no more than this many. They are chosen by content, and evenly from the folders.

    Raises:
        UserError: A folder has no image that can be read.
    """
    listed = [_images_in(folder) for folder in folders]
    paths = list({os.path.realpath(path): path for path in itertools.chain(*listed)}.values())
    said = []
    if most is not None and len(paths) > most:
        said.append(f'{most:,} of the {len(paths):,} empty images are used, to keep the run short.')
        paths = _evenly_from(listed, set(paths), most)
    files = [ImageFile(path, (0, 0)) for path in paths]
    sizes, problems = zip(*read_all('Opening empty images', _size_of, files))
    damaged = [problem for problem in problems if problem]
    if len(damaged) == len(paths):
        raise UserError(f'None of the empty images can be read. {damaged[0]}')
    if damaged:
        said.append(f'Left out {len(damaged):,} empty images that cannot be read. {damaged[0]}')
    split = plain_split(paths, sizes)
    return split.keep_images(split.images.size[:, 0] > 0), said


def _evenly_from(folders: list[list[str]], usable: set[str], most: int) -> list[str]:
    drawn = [sorted(usable.intersection(paths), key=_draw) for paths in folders]
    in_turn = itertools.chain(*itertools.zip_longest(*drawn))
    return sorted([path for path in in_turn if path][:most])


def _images_in(folder: str) -> list[str]:
    root = Path(os.path.abspath(os.path.expanduser(folder)))
    if not root.is_dir():
        raise UserError(f'--empty takes a folder of images, and there is no folder at {folder}.')
    paths = [str(at / name) for at, names in walk(root) for name in names if is_image(name)]
    if not paths:
        raise UserError(
            f'There are no images in {folder}, or below it. To use a video for --empty, save its '
            'frames as images.'
        )
    return paths


def _draw(path: str) -> tuple[bytes, str]:
    """A random rank that follows a file's content, for far less than the cost of decoding it."""
    try:
        with open(path, 'rb') as file:
            file.seek(os.path.getsize(path) // 2)
            return hashlib.sha256(file.read(_SAMPLED_BYTES)).digest(), path
    except OSError:  # It is named when it is opened.
        return b'', path


def _size_of(file: ImageFile) -> tuple[Size, str | None]:
    try:
        return read_header(file.path).size_for(file.size), None
    except DamagedImage as error:
        return (0, 0), str(error)


def with_boxes(split: Split) -> Split:
    """Those of a split's images that have a box."""
    return split.keep_images(np.diff(split.starts) > 0)


def without_labelled(empty: Split, boxed: Iterable[Split]) -> tuple[Split, list[str]]:
    """Leave out, and name, the images that are among those of `boxed`."""
    originals = {
        row: split.images.path[original]
        for split in boxed
        for row, original in copies_in(empty, split).tolist()
    }
    if not originals:
        return empty, []
    rows = sorted(originals)
    names = ''.join(f'\n  {empty.images.path[row]} is {originals[row]}' for row in rows[:10])
    if len(rows) == len(empty):
        raise UserError(f'Every image given as --empty has boxes in the labelled data:{names}')
    said = f'Left out {len(rows):,} of the empty images, as they have boxes in the labelled data:'
    return empty.keep_images(~mask_of(np.array(rows), empty)), [said + names]


def copies_in(empty: Split, other: Split) -> np.ndarray:
    """(P, 2) rows with the same picture. A fixed camera's frame with an animal in it differs.

    So that no step waits, a large split has only those images decoded that share a name or a
    length in bytes with one of the other's.
    """
    ours = _suspects(empty, other)
    theirs = _suspects(other, empty)
    pairs = all_copies(empty.keep_images(ours), other.keep_images(theirs))
    return np.column_stack([np.flatnonzero(ours)[pairs[:, 0]], np.flatnonzero(theirs)[pairs[:, 1]]])


def _suspects(split: Split, other: Split) -> np.ndarray:
    if split.is_small:
        return np.ones(len(split), bool)
    known = {sign for file in other.files() for sign in _signs(file)}
    return np.array([not known.isdisjoint(_signs(file)) for file in split.files()], bool)


def _signs(file: ImageFile) -> tuple[str, tuple]:
    length = os.path.getsize(file.path) if os.path.isfile(file.path) else None
    return Path(file.path).stem, (file.size, length)


def content_keys(empty: Split) -> np.ndarray:
    """(N,) bytes that follow each image's content, in no order that means anything."""
    if empty.is_small:
        return sketch_keys(empty.fingerprints)
    return np.array([_draw(path)[0] for path in empty.images.path], 'S32')


def split_empty(
    empty: Split, trained: np.ndarray, costs: np.ndarray, most: float
) -> tuple[Split, Split]:
    """The images to train on, and the fifth that is held out. Look-alikes stay together.

    Args:
        trained: As `Seen.trained`. What a model has met stays on the side where it was.
        costs: (N,) what it takes to score each image.
        most: What the held-out ones may cost in all, unless the first alone costs more.
    """
    scenes = scenes_of(empty)
    ranks = np.argsort(np.argsort(content_keys(empty), kind='stable'))
    scene_ranks = np.full(scenes.max() + 1, len(empty))
    np.minimum.at(scene_ranks, scenes, ranks)
    order = np.lexsort([ranks, scene_ranks[scenes]])

    def affordable(wanted: np.ndarray) -> np.ndarray:
        rows = order[wanted[order]]
        fits = np.cumsum(costs[rows]) <= max(most, costs[rows[:1]].sum())
        return mask_of(rows[fits], empty)

    apart = np.isin(scenes, scenes[affordable(hold_out(empty, ['any']))])
    apart = (apart | (trained == 0)) & (trained <= 0)
    return empty.keep_images(~apart), empty.keep_images(affordable(apart))
