"""Folders of images that show none of the classes: reading them, and holding some out."""

import hashlib
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from retina_plugin.data.images.sketches import keys_of, nearest, twins, unlikeness
from retina_plugin.data.labels.holding_out import VALIDATION_SHARE, hold_out
from retina_plugin.data.labels.layout import is_image
from retina_plugin.data.labels.records import Boxes, Images, Split
from retina_plugin.errors import UserError
from retina_plugin.progress import in_threads
from retina_plugin.runtime.images.decoders import read_header
from retina_plugin.runtime.images.values import DamagedImage, Size
from retina_plugin.runtime.inputs import walk

_SAMPLED_BYTES = 4096
_NEIGHBOURS = 8


def read_empty(folders: Sequence[str], most: int | None = None) -> tuple[Split, list[str]]:
    """The images in these folders and below, with no boxes, and sentences on any that are left out.

    Args:
        most: Open no more than this many. They are chosen by content, and evenly from the folders.

    Raises:
        UserError: A folder has no image that can be read.
    """
    listed = [_images_in(folder) for folder in folders]
    paths = list({os.path.realpath(path): path for each in listed for path in each}.values())
    said = []
    if most is not None and len(paths) > most:
        said.append(f'{most:,} of the {len(paths):,} empty images are used, to keep the run short.')
        once = set(paths)
        drawn = (sorted(once.intersection(each), key=_draw) for each in listed)
        paths = sorted([*filter(None, itertools.chain(*itertools.zip_longest(*drawn)))][:most])
    sizes, problems = zip(*in_threads('Opening empty images', _size_of, paths, 8))
    split = unboxed(paths, sizes)
    if damaged := [*filter(None, problems)]:
        if len(damaged) == len(paths):
            raise UserError(f'None of the empty images can be read. {damaged[0]}')
        said.append(f'Left out {len(damaged):,} empty images that cannot be read. {damaged[0]}')
    return split.keep_images(split.images.size[:, 0] > 0), said


def unboxed(paths: Sequence[str], sizes: Sequence[Size] | np.ndarray) -> Split:
    """Images of these widths and heights, with no boxes."""
    files, none, whole = np.array(paths, object), np.empty(0), np.empty(0, np.int64)
    size = np.array(sizes, np.int64).reshape(-1, 2)
    images = Images(files, files, np.arange(len(files)), size, np.ones(len(files), bool))
    return Split(images, Boxes(whole, np.empty((0, 4)), whole, none, whole, none, none), 'line')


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


def _size_of(path: str) -> tuple[Size, str | None]:
    try:
        return read_header(path).size_for((0, 0)), None
    except DamagedImage as error:
        return (0, 0), str(error)


def with_boxes(split: Split) -> Split:
    """Those of a split's images that have a box."""
    return split.keep_images(np.diff(split.starts) > 0)


def without_labelled(empty: Split, boxed: Iterable[Split]) -> tuple[Split, list[str]]:
    """Leave out, and name, the images that are among those of `boxed`."""
    same = [(row, each.images.path[at]) for each in boxed for row, at in copies_in(empty, each)]
    if not same:
        return empty, []
    rows = dict(same)
    names = ''.join(f'\n  {empty.images.path[row]} is {rows[row]}' for row in sorted(rows)[:10])
    said = f'Left out {len(rows):,} of the empty images, as they have boxes in the labelled data:'
    if len(rows) == len(empty):
        raise UserError(f'Every image given as --empty has boxes in the labelled data:{names}')
    return empty.keep_images(~np.isin(np.arange(len(empty)), [*rows])), [said + names]


def copies_in(ours: Split, theirs: Split) -> list[tuple[int, int]]:
    """Pairs of rows with the same picture. A fixed camera's frame with an animal in it differs."""

    def file(split: Split, row: int) -> tuple[str, Size]:
        return split.images.path[row], tuple(split.images.size[row].tolist())

    found = twins(ours.sketches, theirs.sketches)
    pairs = [(row, at) for row, at in enumerate(found.tolist()) if at >= 0]
    return [(row, at) for row, at in pairs if unlikeness(*file(ours, row), *file(theirs, at)) <= 1]


def split_empty(
    empty: Split, trained: np.ndarray, costs: np.ndarray, most: float
) -> tuple[Split, Split]:
    """The images to train on, and the fifth that is held out. Like frames stay together.

    Args:
        trained: As `Seen.trained`. What a model has met stays on the side where it was.
        costs: (N,) what it takes to score each image.
        most: What the held-out ones may cost in all, unless the first alone costs more.
    """
    by_content = np.argsort(keys_of(empty.sketches), kind='stable')
    scenes = _scenes(empty.sketches[by_content])[np.argsort(by_content)]
    leads = np.zeros(len(empty), bool)
    leads[by_content[np.unique(scenes[by_content], return_index=True)[1]]] = True
    chosen = scenes[leads][hold_out(empty.keep_images(leads), ['any'])]
    order = by_content[np.argsort(scenes[by_content], kind='stable')]

    def affordable(wanted: np.ndarray) -> np.ndarray:
        rows = order[wanted[order]]
        fits = np.cumsum(costs[rows]) <= max(most, costs[rows[:1]].sum())
        return np.isin(np.arange(len(empty)), rows[fits])

    apart = np.isin(scenes, scenes[affordable(np.isin(scenes, chosen))])
    apart = (apart | (trained == 0)) & (trained <= 0)
    return empty.keep_images(~apart), empty.keep_images(affordable(apart))


def _scenes(sketches: np.ndarray) -> np.ndarray:
    """(N,) the first row of each one's chain of near-identical frames.

    A chain that is too long to hold out, as a fixed camera's is, counts as single frames.
    """
    count = len(sketches)
    near = nearest(sketches, sketches, _NEIGHBOURS)[1]
    rows, ranks = np.nonzero(near >= 0)
    links = coo_matrix((np.ones(len(rows)), (rows, near[rows, ranks])), (count, count))
    chains = connected_components(links, directed=False)[1]
    _, first, lengths = np.unique(chains, return_index=True, return_counts=True)
    return np.where(lengths[chains] > VALIDATION_SHARE * count, np.arange(count), first[chains])
