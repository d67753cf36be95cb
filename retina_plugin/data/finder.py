"""Finding the image that an annotation names."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from retina_plugin.data.layout import Source, is_image, split_named, words

_IMAGE_WORDS = {'images', 'image', 'imgs', 'img', 'jpegimages', 'jpeg', 'jpg', 'png', 'data'}
_IMAGE_WORDS |= {'photos', 'pictures', 'pics', 'frames'}


class ImageFinder:
    """Looks in `--images` if that is given, and otherwise beside and near the annotations.

    Args:
        source: Gives `--images`, and takes a note of every inexact match.
        near: An annotation file, or a folder of them.
        split: The split that notes are filed under.
    """

    def __init__(self, source: Source, near: Path, split: str) -> None:
        self._findings, self._split = source.findings, split
        self._root = source.path if source.path.is_dir() and not source.images else None
        self._vetted: set[str] = set()
        self._listings: dict[str, set[str]] = {}
        self._loose: dict[str, dict[str, list[str]]] = {}
        self.folders = [str(folder) for folder in dict.fromkeys(_folders(source, near, split))]

    def find(self, name: str) -> str:
        """The image's path, or where it was expected."""
        return self.search(name) or os.path.join(self.folders[0], name.replace('\\', '/'))

    def search(self, name: str, any_suffix: bool = False) -> str | None:
        """The image's path, if there is one. With `any_suffix`, `name` has no extension."""
        written = name.strip().replace('\\', '/')
        if not any_suffix:
            for folder in self.folders:
                path = os.path.join(folder, written)
                parent, _, file = path.replace(os.sep, '/').rpartition('/')
                if file in self._listing(parent):
                    self._vet(folder, written, path)
                    return os.path.normpath(path)
        # Paths written on another machine start with folders that are not here.
        parts = [part for part in written.split('/') if part not in ('', '.')]
        for first in range(len(parts)):
            for folder in self.folders:
                found = self._descend(folder, parts[first:], any_suffix)
                if found:
                    self._vet(folder, os.path.relpath(found, folder), found)
                    if not any_suffix:
                        self._findings.add('renamed_image', self._split, f'{name} is {found}')
                    return found
        return None

    def _vet(self, folder: str, name: str, found: str) -> None:
        """Say so if the first image taken from `folder` may be another picture of that name."""
        if folder in self._vetted:
            return
        self._vetted.add(folder)
        for rival in (os.path.join(other, name) for other in self.folders):
            if os.path.isfile(rival) and not os.path.samefile(rival, found):
                example = f'{found} is used, not {rival}; --images names the folder'
                self._findings.add('rival_images', self._split, example)
                break
        if self._root and not Path(folder).is_relative_to(self._root) and _is_odd(Path(folder)):
            self._findings.add('outside_images', self._split, folder)

    def _descend(self, folder: str, parts: list[str], any_suffix: bool) -> str | None:
        """Follow `parts` in any letter case, as long as only one entry fits."""
        for depth, part in enumerate(parts, 1):
            keys = [_fold(part)]
            if depth == len(parts):
                stem = os.path.splitext(keys[0])[0] if is_image(part) else keys[0]
                keys = [f'{keys[0]}/'] if any_suffix else [keys[0], f'{stem}/']
            index = self._loose_index(folder)
            fits = next((index[key] for key in keys if key in index), [])
            if len(fits) > 1:
                fits = [fit for fit in fits if part in (fit, os.path.splitext(fit)[0])]
            if len(fits) != 1:
                return None
            folder = os.path.join(folder, fits[0])
        return folder if is_image(folder) or os.path.isfile(folder) else None

    def _listing(self, folder: str) -> set[str]:
        # One listing costs far less than asking about each of 100,000 files.
        if folder not in self._listings:
            try:
                self._listings[folder] = set(os.listdir(folder))
            except (OSError, ValueError):
                self._listings[folder] = set()
        return self._listings[folder]

    def _loose_index(self, folder: str) -> dict[str, list[str]]:
        """Entries by folded name, and images also by folded stem and a slash."""
        if folder not in self._loose:
            index = self._loose[folder] = defaultdict(list)
            for name in self._listing(folder):
                index[_fold(name)].append(name)
                if is_image(name):
                    index[f'{_fold(os.path.splitext(name)[0])}/'].append(name)
        return self._loose[folder]


def _fold(name: str) -> str:
    return unicodedata.normalize('NFC', name).casefold()


def _is_odd(folder: Path) -> bool:
    """Whether its name says more than "images" or a split, as `annotated_images` does."""
    return any(word not in _IMAGE_WORDS and not split_named(word) for word in words(folder.name))


def _folders(source: Source, near: Path, name: str) -> Iterator[Path]:
    """Folders to look in, the likeliest first. Another split's are never among them."""
    home = near if near.is_dir() else near.parent
    tag = near.stem.removeprefix('instances_').casefold()
    split = split_named(near.stem) or split_named(name) or split_named(home.name)
    # annotations/train/x.xml has its image two folders up, in images/train.
    nested = split_named(home.name) or source.path in home.parent.parents
    bases = [home, *home.parents[: 2 if nested else 1]]
    if source.images:
        bases = [*bases, source.images] if source.images_optional else [source.images]

    def below(folder: Path, depth: int) -> Iterator[Path]:
        own: list[Path] = []
        shared: list[Path] = []
        for child in _subfolders(folder) if depth else ():
            named = split_named(child.name)
            if child.name.casefold() == tag:
                own.insert(0, child)
            elif named and named == split:
                own.append(child)
            elif not named and _IMAGE_WORDS.intersection(words(child.name)):
                shared.append(child)

        def rank(child: Path) -> tuple[bool, bool]:
            return child in shared, _is_odd(child) and child.name.casefold() != tag

        for child in sorted(own + shared, key=rank):
            yield from below(child, depth - 1)
        yield folder

    yield bases[0]
    for base in bases:
        yield from below(base, 2)


def _subfolders(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            return sorted(Path(entry) for entry in entries if entry.is_dir())
    except OSError:
        return []
