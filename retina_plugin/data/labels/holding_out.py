"""Choosing the validation images of data that has no validation split."""

import hashlib
import math
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from retina_plugin.data.images.sketches import LENGTH
from retina_plugin.data.labels.records import Kind, Split

VALIDATION_SHARE = 0.2
MAX_VALIDATION_IMAGES = 5000
# Any mixture of a sketch's patterns will do that means nothing, such as a bright sky would.
_MIXTURE = np.cos(np.arange(LENGTH) ** 2) * (np.arange(LENGTH) > 5)
_IMAGES_A_STRETCH, _MOST_STRETCHES = 50, 10


def roboflow_source(path: str) -> str | None:
    """Roboflow names the augmented copies of one photo NAME.rf.HASH. This is the NAME."""
    name, mark, _ = os.path.basename(path).partition('.rf.')
    return name if mark else None


def photos_of(split: Split) -> np.ndarray:
    """(N,) a number from 0 for each image, which the copies of one photo share."""
    numbers: dict[str, int] = {}
    names = (roboflow_source(path) or path for path in split.images.path)
    return np.array([numbers.setdefault(name, len(numbers)) for name in names], np.int64)


def hold_out(split: Split, classes: Sequence[str]) -> np.ndarray:
    """A mask of validation images. It goes by the pictures, not by their names, order or format.

    They are ranked by a number that hardly moves when a picture is resized or saved again. As like
    pictures have like numbers, the fifth is taken from each class, and from all along its ranks.
    """
    photos = photos_of(split)
    draws = np.full(photos.max(initial=-1) + 1, np.inf)
    own = (split.sketches.astype(float) * _MIXTURE).sum(axis=1)
    blank = np.isnan(own)  # These have only their names.
    own[blank] = [zlib.crc32(os.fsencode(Path(path).stem)) for path in split.images.path[blank]]
    np.minimum.at(draws, photos, own)
    # Exact copies have one draw, and from here on they are one photo too.
    draws, photos = np.unique(draws[photos], return_inverse=True)
    rarest = np.full(len(draws), len(classes))
    objects = split.boxes.kind == Kind.OBJECT
    labels = split.boxes.label[objects]
    by_rarity = np.lexsort([np.array(classes, str), np.bincount(labels, minlength=len(classes))])
    np.minimum.at(rarest, photos[split.boxes.image[objects]], np.argsort(by_rarity)[labels])
    turn = np.zeros(len(draws))
    for rows in (np.flatnonzero(rarest == one) for one in np.unique(rarest)):
        stretches = min(math.ceil(len(rows) / _IMAGES_A_STRETCH), _MOST_STRETCHES)
        turn[rows] = (np.arange(len(rows)) + 0.5) / len(rows) * stretches % 1
    order = np.lexsort([rarest, turn])
    has_objects = rarest[order] < len(classes)
    return np.isin(photos, _first_fifth(order[has_objects], order[~has_objects], len(split)))


def hold_out_by_name(split: Split) -> np.ndarray:
    """The mask that models of formats 1 and 2 were trained with."""
    names = [os.path.splitext(os.path.basename(path))[0] for path in split.images.path]
    photos = [name.partition('.rf.')[0].encode(errors='replace') for name in names]
    if len(set(photos)) * 10 < len(photos):  # Folders of frames, numbered alike.
        root = len(os.path.commonprefix(list(split.images.path)))
        photos = [path[root:].encode(errors='replace') for path in split.images.path]
    draws = np.array([hashlib.sha256(photo).hexdigest()[:16] for photo in photos], dtype='U16')
    with_objects, empty = np.unique(draws[split.has_objects]), np.unique(draws[~split.has_objects])
    return np.isin(draws, _first_fifth(with_objects, empty, len(split)))


def _first_fifth(with_objects: np.ndarray, empty: np.ndarray, images: int) -> np.ndarray:
    share = min(VALIDATION_SHARE, MAX_VALIDATION_IMAGES / max(images, 1))
    count = max(round(share * len(with_objects)), int(len(with_objects) > 1))
    return np.concatenate([with_objects[:count], empty[: round(share * len(empty))]])
