"""Finding the images that annotations name. All of one file's come from one folder."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, reduce
from pathlib import Path

from retina_plugin.data.labels.layout import Source, is_image, split_named, words
from retina_plugin.data.labels.listings import IMAGE_WORDS, Listings, fold
from retina_plugin.data.labels.uploads import without_prefix
from retina_plugin.errors import UserError
from retina_plugin.runtime.inputs import walk

_SAMPLE = 200  # Names by which the folder is chosen.
_SEARCHES_AROUND = 10  # Each looks at every file nearby, and a few make the point.

_Way = tuple[str, bool]  # A folder, and whether the folders in the names are dropped.


class ImageFinder:
    """Chooses the folder in which `names` are found, and looks nowhere else.

    Args:
        source: Gives `--images`, and takes a note of every inexact match.
        near: An annotation file, or a folder of them.
        split: The split that notes are filed under.
        names: The images, as written. Without them, the first name to be found decides.
        also: Other folders that the annotations point to.
        listings: What the data set's other finders have listed, where there may be many.
    """

    def __init__(
        self,
        source: Source,
        near: Path,
        split: str,
        names: Sequence[str] = (),
        also: Iterable[Path] = (),
        listings: Listings | None = None,
    ) -> None:
        self._source, self._split, self._near, self._open = source, split, near, not names
        self._listings = listings or Listings()
        self._below = cache(self._descend)
        self._ranks: dict[str, int] = {}
        for folder, rank in _candidates(source, near, split, also, self._listings):
            self._ranks.setdefault(str(folder), rank)
        self.folders = list(self._ranks)
        self._ways = self._choose(names[:: len(names) // _SAMPLE + 1]) if names else []

    def find(self, name: str) -> str:
        """The image's path, or where it was expected."""
        root = self._ways[0][0] if self._ways else self.folders[0]
        return self.search(name) or os.path.normpath(os.path.join(root, _tidy(name)))

    def search(self, name: str, any_suffix: bool = False) -> str | None:
        """The image's path, if there is one. With `any_suffix`, `name` has no extension.

        Raises:
            UserError: Another path has led to the same image.
        """
        if self._open and not self._ways:
            self._ways = self._choose([name])
        name = _tidy(name)
        for way in self._ways:
            if found := self._follow(way, name):
                ending = re.sub(r'^(\.\./)+', '', name).lstrip('/') if '/' in name else name
                exact = f'/{found}'.replace(os.sep, '/').endswith(f'/{ending}')
                if any_suffix:  # Letter case is overlooked too, but not an upload's prefix.
                    exact = fold(os.path.basename(found)).startswith(fold(posixpath.basename(name)))
                self._source.claim(found, found if exact else name)
                if not exact:
                    self._source.findings.add('renamed_image', self._split, f'{name} is {found}')
                return found
        return None

    def _choose(self, written: Sequence[str]) -> list[_Way]:
        names = list(map(_tidy, written))
        ways = [(folder, flat) for flat in (False, True) for folder in self.folders]
        hits = {way: {n: at for n in names if (at := self._follow(way, n))} for way in ways}
        as_written = hits[ways[0]] if 2 * len(hits[ways[0]]) >= len(names) else {}

        def merit(way: _Way) -> tuple[bool, bool, bool, int, int]:
            # Masks are named like their images, with another extension.
            same_kind = any(fold(at[-4:]) == fold(name[-4:]) for name, at in hits[way].items())
            agrees = as_written.items() <= hits[way].items()
            has_most = 2 * len(hits[way]) >= len(names)
            return same_kind, agrees, has_most, -self._ranks[way[0]], len(hits[way])

        ways = [way for way in ways if hits[way]]
        best = max(ways, key=merit, default=None)
        if 2 * len(set().union(*hits.values())) < len(names):
            self._say_where(names)
        if not best:
            return []
        rivals = (
            f'{ours} is used, not {theirs}; --images names the folder'
            for way in ways
            if way[1] <= best[1]
            for name, ours in hits[best].items()
            if (theirs := hits[way].get(name, ours))[-4:] == ours[-4:]
            and os.path.realpath(theirs) != os.path.realpath(ours)
        )
        if rival := next(rivals, None):
            self._source.findings.add('rival_images', self._split, rival)
        root, flat = best
        home = _data_folder(self._source)
        if not self._source.images and not Path(root).is_relative_to(home):
            if inside := next(_holding(names, walk(home, 2)), None):
                raise UserError(
                    f'The images of {self._near} may be those in {inside} or those in {root}. '
                    'Name the folder with --images.'
                )
            self._source.findings.add('image_folder', None, root)
        if Path(root).name.casefold() == _tag(self._near):
            return [best]
        # images/jpg and images/png are one folder in parts, if they share no name.
        parts = [best]
        for way in ways:
            beside = Path(way[0]).parent == Path(root).parent and Path(root).is_relative_to(home)
            shares_no_name = all(hits[way].keys().isdisjoint(hits[part]) for part in parts)
            if beside and way[1] == flat and shares_no_name:
                parts.append(way)
                example = f'{next(iter(hits[way].values()))} is in {way[0]}, and others in {root}'
                if not Path(way[0]).is_relative_to(home):
                    self._source.findings.add('image_folder', None, example)
        return parts

    def _say_where(self, names: list[str]) -> None:
        """Name the folders around that hold most of these images, though nothing points to them."""
        self._listings.searches_around += 1
        if self._listings.searches_around > _SEARCHES_AROUND:
            return
        above = _data_folder(self._source).parent
        around = dict(walk(above, 1)) if os.access(above, os.R_OK) else {}
        for folder in _holding(names, (self._source.folders | around).items()):
            self._source.findings.add('outside_images', self._split, str(folder))

    def _follow(self, way: _Way, name: str) -> str | None:
        written, _, file = name.rpartition('/')
        found = self._entry(self._below(way[0], '' if way[1] else written), file, image=True)
        return found if is_image(found) or os.path.isfile(found) else None

    def _descend(self, root: str, written: str) -> str:
        """Paths that were written on another machine start with folders that are not here."""
        if os.path.isdir(whole := os.path.normpath(os.path.join(root, written))):
            return whole
        parts = written.split('/')
        tails = (reduce(self._entry, parts[first:], root) for first in range(len(parts)))
        return next(filter(os.path.isdir, tails), '')

    def _entry(self, folder: str, name: str, image: bool = False) -> str:
        """`name` in `folder`, or the one entry that stands for it.

        That may differ in letter case and, for an image, in extension or by an upload's prefix.
        """
        if name in self._listings.names(folder) and (is_image(name) or not image):
            return os.path.join(folder, name)
        stem = os.path.splitext(name)[0] if is_image(name) else name
        index = self._listings.index(folder)
        fits = index.by_name.get(fold(name), [])
        if image and not any(map(is_image, fits)):
            fits = index.by_stem.get(fold(stem)) or fits
        if image and not fits and (original := without_prefix(stem)):
            fits = index.by_upload.get(fold(original), [])
        if len(fits) > 1:
            fits = [fit for fit in fits if name in (fit, os.path.splitext(fit)[0])]
        return os.path.join(folder, fits[0]) if len(fits) == 1 else ''


def _holding(names: list[str], folders: Iterable[tuple[Path, list[str]]]) -> Iterator[Path]:
    """The folders whose files include most of `names`."""
    wanted = set(map(posixpath.basename, names))
    return (at for at, files in folders if 2 * len(wanted.intersection(files)) > len(wanted))


def _candidates(
    source: Source, near: Path, name: str, also: Iterable[Path], listings: Listings
) -> Iterator[tuple[Path, int]]:
    """Folders with their rank, which is 0 for the likeliest. Another split's are never one."""
    home = near if near.is_dir() else near.parent
    split = split_named(near.stem) or split_named(name) or split_named(home.name)
    # annotations/train/x.xml has its image two folders up, in images/train.
    nested = split_named(home.name) or source.path in home.parent.parents
    bases = [home, *also, *home.parents[: 2 if nested else 1]]
    if source.images:
        bases = [*bases, source.images] if source.images_optional else [source.images]

    def below(folder: Path, depth: int, inside: bool, odd: bool) -> Iterator[tuple[Path, bool]]:
        """Subfolders named for the split or for images. An odd name says more than that."""
        towards_home = home.relative_to(folder).parts[:1] if home.is_relative_to(folder) else ()
        children = listings.image_folders(folder, [_tag(near), *towards_home]) if depth else []
        for child in sorted(children, key=lambda c: (c.lower() != _tag(near), not split_named(c))):
            named, said = split_named(child), set(words(child))
            own = child.casefold() == _tag(near)
            if own or (named == split if named else said & IMAGE_WORDS):
                extra = {word for word in said - IMAGE_WORDS if not split_named(word)}
                plain = own or (not extra if named else child.lower() in IMAGE_WORDS)
                if plain or inside:
                    yield from below(folder / child, depth - 1, inside, odd or not plain)
        yield folder, odd

    yield bases[0], 0
    for position, base in enumerate(bases):
        inside = base == source.images or base.is_relative_to(_data_folder(source))
        yield from ((one, 2 * position + odd) for one, odd in below(base, 2, inside, False))


def _data_folder(source: Source) -> Path:
    """What the user gave, or its folder, or the one above a folder that is only for labels."""
    home = source.path if source.path.is_dir() else source.path.parent
    for_labels = re.fullmatch('(?i)(ann(o|ot|otation)?|label|json|xml|csv)s?', home.name)
    return home.parent if for_labels else home


def _tag(near: Path) -> str:
    return near.stem.removeprefix('instances_').casefold()


def _tidy(name: str) -> str:
    return posixpath.normpath(name.strip().replace('\\', '/'))
