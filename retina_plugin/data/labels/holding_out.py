"""Choosing the validation images of data that has no validation split."""

import hashlib
import math
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from retina_plugin.data.images.fingerprints import SKETCH_LENGTH
from retina_plugin.data.images.look_alikes import NEIGHBOURS, look_alikes, same_keys
from retina_plugin.data.labels.copies import all_copies, roboflow_source
from retina_plugin.data.labels.places import Places, same_boxes
from retina_plugin.data.labels.records import Kind, Split

VALIDATION_SHARE = 0.2
MAX_VALIDATION_IMAGES = 5000
# Any mixture of a sketch's patterns will do that means nothing, such as a bright sky would.
_MIXTURE = np.cos(np.arange(SKETCH_LENGTH) ** 2) * (np.arange(SKETCH_LENGTH) > 5)
_IMAGES_A_STRETCH = 50
_MOST_STRETCHES = 10
_LARGEST_SCENE = 1 / 3  # Of the images. Holding out a larger one would cost training too much.


def hold_out(split: Split, classes: Sequence[str]) -> np.ndarray:
    """A mask of validation images: a fifth of each class, by whole scenes."""
    held = _fifth_of(split, classes, scenes_of(split))
    objects = split.boxes.kind == Kind.OBJECT
    labels = split.boxes.label[objects]
    is_held = held[split.boxes.image[objects]]
    if np.isin(labels[is_held], labels[~is_held]).all():
        return held
    return _fifth_of(split, classes, _pictures_of(split))  # A class was all in held-out scenes.


def scenes_of(split: Split) -> np.ndarray:
    """(N,) a number for each image, which it shares with its look-alikes and with theirs.

    Roboflow's copies of one photo count as look-alikes. A large split is not decoded, so there
    they are the images with the same boxes. A scene that is too large to hold out, as a fixed
    camera's is, is taken apart into its pictures.
    """
    names = np.array([hash(roboflow_source(path) or path) for path in split.images.path], np.int64)
    if split.is_small:
        alike = look_alikes(split.fingerprints, split.fingerprints, 2 * NEIGHBOURS)
    else:
        places = Places.of(split)
        alike = same_boxes(places, places, 2)
    scenes = _linked(len(split), np.concatenate([same_keys(names, names), alike]))
    sizes = np.bincount(scenes)[scenes]
    too_large = (sizes > 1) & (sizes > _LARGEST_SCENE * len(split))
    if too_large.any():
        scenes[too_large] = len(split) + _pictures_of(split.keep_images(too_large))
    return scenes


def _pictures_of(split: Split) -> np.ndarray:
    """(N,) a number for each image, which only its copies share."""
    if split.is_small:
        return _linked(len(split), all_copies(split, split))
    paths = np.array([hash(path) for path in split.images.path], np.int64)
    return _linked(len(split), same_keys(paths, paths))


def _linked(count: int, pairs: np.ndarray) -> np.ndarray:
    links = coo_matrix((np.ones(len(pairs)), tuple(pairs.T)), (count, count))
    return connected_components(links, directed=False)[1].astype(np.int64)


def _draws(split: Split) -> np.ndarray:
    """(N,) numbers to rank the images by, in which like pictures are near one another.

    In a small split they hardly move when a picture is renamed, resized or saved again. A large
    one goes by the order of its paths, in which a video's frames follow one another.
    """
    if not split.is_small:
        return np.unique(split.images.path, return_inverse=True)[1].astype(float)
    draws = (split.fingerprints['sketch'].astype(float) * _MIXTURE).sum(axis=1)
    blank = np.isnan(draws)  # These have only their names.
    draws[blank] = [zlib.crc32(os.fsencode(Path(path).stem)) for path in split.images.path[blank]]
    return draws


def _fifth_of(split: Split, classes: Sequence[str], groups: np.ndarray) -> np.ndarray:
    """Whole groups, taken from each class, and in stretches from all along its ranks."""
    draws = np.full(groups.max(initial=-1) + 1, np.inf)
    np.minimum.at(draws, groups, _draws(split))
    _, groups, sizes = np.unique(draws[groups], return_inverse=True, return_counts=True)
    rarest = _rarest_classes(split, classes, groups, len(sizes))
    turn = np.zeros(len(sizes))
    for label in np.unique(rarest):
        rows = np.flatnonzero(rarest == label)
        stretches = min(math.ceil(len(rows) / _IMAGES_A_STRETCH), _MOST_STRETCHES)
        turn[rows] = (np.arange(len(rows)) + 0.5) / len(rows) * stretches % 1
    order = np.lexsort([rarest, turn])
    has_objects = rarest[order] < len(classes)
    with_objects = order[has_objects]
    empty = order[~has_objects]
    chosen = _first_fifth(with_objects, sizes[with_objects], len(split), len(with_objects) > 1)
    return np.isin(groups, np.r_[chosen, _first_fifth(empty, sizes[empty], len(split), False)])


def _rarest_classes(
    split: Split, classes: Sequence[str], groups: np.ndarray, count: int
) -> np.ndarray:
    """For each group, its rarest class's rank in rarity, or `len(classes)` if it has no objects."""
    objects = split.boxes.kind == Kind.OBJECT
    labels = split.boxes.label[objects]
    by_rarity = np.lexsort([np.array(classes, str), np.bincount(labels, minlength=len(classes))])
    rarest = np.full(count, len(classes))
    np.minimum.at(rarest, groups[split.boxes.image[objects]], np.argsort(by_rarity)[labels])
    return rarest


def _first_fifth(groups: np.ndarray, sizes: np.ndarray, total: int, needs_one: bool) -> np.ndarray:
    """The first groups, which come nearest to a fifth of their images. `total` is the split's."""
    share = min(VALIDATION_SHARE, MAX_VALIDATION_IMAGES / max(total, 1))
    fitting = np.cumsum(sizes) - sizes / 2 <= round(share * sizes.sum())
    return groups[: max(fitting.sum(), int(needs_one))]


def hold_out_by_name(split: Split) -> np.ndarray:
    """The mask that models of formats 1 and 2 were trained with."""
    names = [os.path.splitext(os.path.basename(path))[0] for path in split.images.path]
    photos = [name.partition('.rf.')[0].encode(errors='replace') for name in names]
    if len(set(photos)) * 10 < len(photos):  # Folders of frames, numbered alike.
        root = len(os.path.commonprefix(list(split.images.path)))
        photos = [path[root:].encode(errors='replace') for path in split.images.path]
    draws = np.array([hashlib.sha256(photo).hexdigest()[:16] for photo in photos], dtype='U16')
    with_objects = np.unique(draws[split.has_objects])
    empty = np.unique(draws[~split.has_objects])
    chosen = [
        _first_fifth(with_objects, np.ones(len(with_objects)), len(split), len(with_objects) > 1),
        _first_fifth(empty, np.ones(len(empty)), len(split), False),
    ]
    return np.isin(draws, np.concatenate(chosen))
