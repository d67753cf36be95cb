"""Pairing images with annotation files, in formats that have a file for each image."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from retina_plugin.data.labels.drafts import Draft
from retina_plugin.data.labels.finder import ImageFinder
from retina_plugin.data.labels.layout import Source, grouped, is_image
from retina_plugin.data.labels.listings import Listings
from retina_plugin.data.labels.readers.pages import refuse_if_paged
from retina_plugin.errors import UserError
from retina_plugin.progress import progress


class Format(NamedTuple):
    """How to read one file.

    Attributes:
        what, place_name: What the file is, and what a box's place in it counts.
        parse: Gives its content, or None if it is something else.
        image_name: The name written in that content, or ''.
        add: Takes the draft, the file, its content and its image's path.
    """

    what: str
    place_name: str
    parse: Callable[[Path], Any]
    image_name: Callable[[Any], str]
    add: Callable[[Draft, Path, Any, str], None]


def read_each(
    source: Source, files: list[Path], splits: dict[str, list[Path]], format: Format
) -> dict[str, Draft]:
    """A draft of each of `splits`, into which some or all of `files` are sorted."""

    def written_in(file: Path) -> str:
        return '' if (content := format.parse(file)) is None else format.image_name(content)

    drafts, images = {}, _Images(source, files, written_in)
    for split, members in splits.items():
        draft = drafts[split] = Draft(source, split, format.place_name)
        find = images.finder(split, members)
        for file in progress(f'Reading {split} annotations', members):
            if (content := format.parse(file)) is not None:
                format.add(draft, file, content, find(file, format.image_name(content)))
            elif file == source.path:
                raise UserError(f'{file} is not {format.what}.')
            else:
                source.leave_out([file], f'is not {format.what}')
    images.note_unlabelled(drafts.values())
    return drafts


def by_folder(files: Iterable[Path]) -> dict[Path, list[Path]]:
    return grouped(files, lambda file: file.parent)


def by_folder_name(source: Source, files: list[Path]) -> dict[str, list[Path]]:
    """Sort files into splits. A file's own name is its image's, so test_1.json names none."""
    if not source.path.is_dir():
        return {source.split: files}
    inside = by_folder(files)
    splits = source.by_split(inside).items()
    return {split: [file for at in folders for file in inside[at]] for split, folders in splits}


class _Images:
    """Finds each file's image by the file's own name, and then by the name written in it.

    Args:
        files: All the annotation files.
        written_in: Reads the image's name from a file, or gives ''.
    """

    def __init__(
        self, source: Source, files: list[Path], written_in: Callable[[Path], str]
    ) -> None:
        self._source, self._written_in = source, written_in
        self._stems = {file.stem for file in files}
        self._listings = Listings()
        self._described: set[tuple[str, str]] = set()  # Splits, and images with a file in them.

    def finder(self, split: str, files: list[Path]) -> Callable[[Path, str], str]:
        """For one split: from a file and the name written in it, to its image's path."""
        finders = {
            folder: ImageFinder(
                self._source,
                folder,
                split,
                list(self._sample_names(inside)),
                listings=self._listings,
            )
            for folder, inside in by_folder(files).items()
        }

        def find(file: Path, written: str) -> str:
            finder, name = finders[file.parent], self._name(file, written)
            found = finder.search(name) if Path(name).stem == file.stem and is_image(name) else None
            found = found or finder.search(file.stem, any_suffix=True)
            found = found or finder.find(f'{name}.jpg' if name == file.stem else name)
            if (split, found) in self._described:
                refuse_if_paged(found, f'{file} is its second annotation file')
            self._described.add((split, found))
            self._source.claim(f'{found} in {split}', str(file))
            return found

        return find

    def note_unlabelled(self, drafts: Iterable[Draft]) -> None:
        """An image with no file may be full of objects, so it can't serve as background."""
        found = {path for one in drafts for path in one.files() if self._source.folders}
        for folder in sorted({os.path.dirname(one) for one in found if is_image(one)}):
            paths = (path for path in sorted(Path(folder).glob('[!.]*')) if is_image(path.name))
            alone = (one for one in paths if str(one) not in found and one.stem not in self._stems)
            self._source.leave_out(alone, kind='unlabelled_image')

    def _name(self, file: Path, written: str) -> str:
        """The written name, unless it went stale in a renaming and is now another file's image."""
        written = written.replace('\\', '/')
        stem = Path(written).stem if is_image(written) else written
        return written if written and (stem == file.stem or stem not in self._stems) else file.stem

    def _sample_names(self, files: list[Path]) -> Iterator[str]:
        for file in files[:: len(files) // 20 + 1]:
            name = self._name(file, self._written_in(file))
            yield from [name] if Path(name).stem == file.stem else [file.stem, name]
