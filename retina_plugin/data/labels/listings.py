"""What folders hold. Each is listed once, which costs far less than asking about each file."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from retina_plugin.data.labels.layout import is_image, split_named, words
from retina_plugin.data.labels.uploads import as_uploaded

IMAGE_WORDS = {'images', 'image', 'imgs', 'img', 'jpegimages', 'jpeg', 'jpg', 'png', 'data'}
IMAGE_WORDS |= {'photos', 'pictures', 'pics', 'frames'}


class Index(NamedTuple):
    """A folder's entries by folded name, and its images by folded stem and by an upload's stem."""

    by_name: dict[str, list[str]]
    by_stem: dict[str, list[str]]
    by_upload: dict[str, list[str]]


class Listings:
    """Remembers each answer, for as long as one data set is being read."""

    def __init__(self) -> None:
        self.searches_around = 0  # For images that were not where they should be.
        self.names = cache(self._names)
        self.index = cache(self._index)
        self._subfolders = cache(self._find_subfolders)
        self._series = cache(self._find_series)

    def image_folders(self, folder: Path, own: Iterable[str]) -> list[str]:
        """The subfolders that are called one of `own`, or are named for images or for a split.

        Beside `frames_07` of its own, an annotation file has no use for `frames_08`.
        """
        subfolders = self._subfolders(folder)
        chosen = {name for wanted in own for name in subfolders.get(fold(wanted), ())}
        numbered = {tuple(words(name)) for name in chosen if any(map(str.isdigit, name))}
        for letters, names in self._series(folder).items():
            if letters not in numbered:
                chosen.update(names)
        return sorted(chosen)

    def _names(self, folder: str) -> set[str]:
        try:
            return set(os.listdir(folder))
        except (OSError, ValueError):
            return set()

    def _index(self, folder: str) -> Index:
        index = Index(defaultdict(list), defaultdict(list), defaultdict(list))
        for name in self.names(folder):
            index.by_name[fold(name)].append(name)
            if is_image(name):
                stem = os.path.splitext(name)[0]
                index.by_stem[fold(stem)].append(name)
                index.by_upload[fold(as_uploaded(stem))].append(name)
        return index

    def _find_subfolders(self, folder: Path) -> dict[str, list[str]]:
        """By folded name."""
        subfolders = defaultdict(list)
        for name in self.names(str(folder)):
            if not is_image(name) and (folder / name).is_dir():
                subfolders[fold(name)].append(name)
        return subfolders

    def _find_series(self, folder: Path) -> dict[tuple[str, ...], list[str]]:
        """The subfolders that are named for images or for a split, by their words."""
        series = defaultdict(list)
        for name in chain.from_iterable(self._subfolders(folder).values()):
            if split_named(name) or IMAGE_WORDS.intersection(words(name)):
                series[tuple(words(name))].append(name)
        return series


def fold(name: str) -> str:
    """A name without the differences that some file systems overlook."""
    return unicodedata.normalize('NFC', name).casefold()
