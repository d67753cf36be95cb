"""The one record type that every format is read into: a table of images and a table of boxes."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from functools import cache, cached_property
from typing import Any, TypeVar

import numpy as np

from retina_plugin.data.images.fingerprints import fingerprints_of
from retina_plugin.data.images.reading import ImageFile, image_files

SMALL = 2000  # Images. Decoding a split of so many keeps nobody waiting for long.
_T = TypeVar('_T', 'Images', 'Boxes')


class Kind(IntEnum):
    """Anything but an object is ignored in training and in scoring."""

    OBJECT = 0
    CROWD = 1
    DIFFICULT = 2


@dataclass(frozen=True)
class Images:
    """Columns of N rows."""

    path: np.ndarray  # str objects
    source: np.ndarray  # str objects: the annotation file that describes the image
    id: np.ndarray  # COCO's own id, else the position. int64, or objects if the ids are text.
    size: np.ndarray  # (N, 2) width and height; 0 where not yet known
    opened: np.ndarray  # bool: the file has been checked, and `size` is its own


@dataclass(frozen=True)
class Boxes:
    """Columns of M rows, sorted by image."""

    image: np.ndarray  # row in `Images`
    xyxy: np.ndarray  # (M, 4) float64 pixels
    label: np.ndarray
    score: np.ndarray  # float32 soft target, 1 unless given
    kind: np.ndarray  # `Kind`
    area: np.ndarray  # as given, which for COCO is the mask's; 0 if not given
    place: np.ndarray  # objects: the line or id in the image's source


def _rows(table: _T, rows: np.ndarray) -> _T:
    return type(table)(**{name: column[rows] for name, column in vars(table).items()})


@dataclass(frozen=True)
class Split:
    """Images and their boxes. `len` counts images."""

    images: Images
    boxes: Boxes
    place_name: str  # What `boxes.place` counts: 'line', 'object', 'annotation' or 'feature'.
    dropped: int = 0  # Boxes in the annotations that are not in `boxes`.

    def __len__(self) -> int:
        return len(self.images.path)

    def __deepcopy__(self, memo: Any) -> 'Split':
        return self  # It never changes, and MMEngine copies a dataset's config several times.

    @cached_property
    def starts(self) -> np.ndarray:
        """(N + 1,) image i owns the boxes from `starts[i]` up to `starts[i + 1]`."""
        return np.searchsorted(self.boxes.image, np.arange(len(self) + 1))

    @cached_property
    def fingerprints(self) -> np.ndarray:
        """What each image is known by, whatever its name. The first use decodes every file."""
        return fingerprints_of(self.files())

    @property
    def is_small(self) -> bool:
        return len(self) <= SMALL

    @property
    def has_objects(self) -> np.ndarray:
        """(N,) which images have a box that is to be found."""
        return self.count_by_image(self.boxes.kind == Kind.OBJECT) > 0

    def files(self, rows: np.ndarray | slice = slice(None)) -> list[ImageFile]:
        return image_files(self.images.path[rows], self.images.size[rows])

    def rows_of(self, image: int) -> slice:
        return slice(self.starts[image], self.starts[image + 1])

    def count_by_image(self, which: np.ndarray) -> np.ndarray:
        """(N,) how many of the boxes picked by the mask `which` each image has."""
        return np.bincount(self.boxes.image[which], minlength=len(self))

    def keep_boxes(self, keep: np.ndarray) -> 'Split':
        """Drop, and count, the boxes where the mask `keep` is false."""
        if keep.all():
            return self
        dropped = self.dropped + int((~keep).sum())
        return replace(self, boxes=_rows(self.boxes, keep), dropped=dropped)

    def keep_images(self, keep: np.ndarray) -> 'Split':
        """Drop the images where the mask `keep` is false, counting their boxes."""
        if keep.all():
            return self
        rest = self.keep_boxes(keep[self.boxes.image])
        boxes = replace(rest.boxes, image=(np.cumsum(keep) - 1)[rest.boxes.image])
        return replace(rest, images=_rows(self.images, keep), boxes=boxes)

    def describe_box(self, row: int | np.integer) -> str:
        """Where a person finds this box: file, line or id, coordinates and image."""
        image = self.boxes.image[row]
        corners = ', '.join(f'{value:g}' for value in self.boxes.xyxy[row])
        return (
            f'{self.images.source[image]}, {self.place_name} {self.boxes.place[row]}: '
            f'({corners}) on {self.images.path[image]}'
        )


def plain_split(paths: Sequence[str], sizes: Any, boxes: Sequence[Sequence[Any]] = ()) -> Split:
    """Images of these widths and heights. `boxes` has a list of xyxy for each, with no classes."""
    files = np.array(paths, object)
    size = np.array(sizes, np.int64).reshape(-1, 2)
    images = Images(files, files, np.arange(len(files)), size, np.ones(len(files), bool))
    owners = np.repeat(np.arange(len(boxes)), np.array([len(own) for own in boxes], np.int64))
    xyxy = np.array([box for own in boxes for box in own], float).reshape(-1, 4)
    zeros = np.zeros(len(owners), np.int64)
    return Split(images, Boxes(owners, xyxy, zeros, zeros + 1.0, zeros, zeros, zeros), 'object')


def real_paths(split: Split) -> list[str]:
    """The images' paths, spelt so that two routes to one folder give the same text."""
    real_folder = cache(lambda folder: os.path.join(os.path.realpath(folder), ''))
    parts = (path.rpartition(os.sep) for path in split.images.path)
    return [real_folder(folder + slash) + name for folder, slash, name in parts]


def stacked(tables: Sequence[_T]) -> dict[str, np.ndarray]:
    """Each column of several tables, end to end."""
    names = [column.name for column in fields(tables[0])]
    return {name: np.concatenate([getattr(table, name) for table in tables]) for name in names}


def followed_by(first: Split, second: Split) -> Split:
    """The images of two splits that have the same classes. Ids that clash are numbered afresh."""
    if not len(second):
        return first
    images = stacked([first.images, second.images])
    if len(set(images['id'].tolist())) < len(images['id']):
        images['id'] = np.arange(len(images['id']))
    later = replace(second.boxes, image=second.boxes.image + len(first))
    boxes = Boxes(**stacked([first.boxes, later]))
    return replace(first, images=type(first.images)(**images), boxes=boxes)
