"""The files below a user's path, and the splits that their names give."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from retina_plugin.data.labels.findings import Findings
from retina_plugin.data.labels.options import DataOptions
from retina_plugin.errors import UserError
from retina_plugin.runtime.images.decoders import IMAGE_SUFFIXES
from retina_plugin.runtime.inputs import walk

ALL = 'all'  # The one split of data that has none of its own.
SEARCH_DEPTH = 4

_Key = TypeVar('_Key')
_NAMES_A_LINE = 30
_WORD = re.compile('[A-Z]?[a-z]+|[A-Z]+(?![a-z])')
_SPLIT_WORDS = {
    **dict.fromkeys(('train', 'training', 'trainval'), 'train'),
    **dict.fromkeys(('val', 'valid', 'validation', 'validate', 'eval', 'dev'), 'val'),
    **dict.fromkeys(('test', 'testing'), 'test'),
}


def words(name: str) -> list[str]:
    """The runs of letters in a name, in lower case: `JPEGImages_2` has 'jpeg' and 'images'."""
    return [word.lower() for word in _WORD.findall(name)]


def split_named(*names: str) -> str | None:
    """The split that the last name to mention one means: `instances_val2017` is 'val'."""
    said = (word for name in reversed(names) for word in words(name))
    return next(filter(None, map(_SPLIT_WORDS.get, said)), None)


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def grouped(files: Iterable[Path], key: Callable[[Path], _Key]) -> dict[_Key, list[Path]]:
    groups = defaultdict(list)
    for file in files:
        groups[key(file)].append(file)
    return groups


@dataclass
class Source:
    """What a reader is given: the user's path, and where to put what it notices."""

    path: Path
    images: Path | None = None
    findings: Findings = field(default_factory=Findings)
    split: str = ALL  # The name that data with no splits of its own goes by.
    images_optional: bool = False  # `images` was given for other data, so look nearby too.
    options: DataOptions = field(default_factory=DataOptions)
    model_labelled: bool = False  # The file says that `retina predict` wrote it.
    handled: set[str] = field(default_factory=set)  # Files that were read, or are in a finding.
    unread_fields: set[str] = field(default_factory=set)  # Columns and attributes.
    skipped: dict[Path, str] = field(default_factory=dict, init=False)  # As `walk` gives them.
    _claims: dict[str, str] = field(default_factory=dict)

    @cached_property
    def folders(self) -> dict[Path, list[str]]:
        """The file names in each folder at and below the path. Empty if the path is a file."""
        return dict(walk(self.path, SEARCH_DEPTH, self.skipped)) if self.path.is_dir() else {}

    def files(self, *suffixes: str) -> list[Path]:
        """The path itself, or the files below it, that end in one of `suffixes`."""
        listed = (self.folders or {self.path.parent: [self.path.name]}).items()
        return [at / one for at, names in listed for one in names if one.lower().endswith(suffixes)]

    def split_of(self, file: Path) -> str | None:
        """The split that `file` is in, going by the names between the user's path and it."""
        return split_named(*file.relative_to(self.path).parts)

    def by_split(self, files: Iterable[Path]) -> dict[str, list[Path]]:
        """Sort files by the split they name. If some name one, the rest are left out."""
        groups = grouped(files, lambda file: self.split_of(file) or ALL)
        if set(groups) == {ALL}:
            return {self.split: groups[ALL]}
        self.leave_out(groups.pop(ALL, []))
        return groups

    def one_file_a_split(self, files: Iterable[Path]) -> dict[str, Path]:
        """Sort files that each describe a whole split. Raises UserError if that is unclear."""
        chosen = {}
        for split, rivals in self.by_split(files).items():
            parts = [file for file in rivals if 'trainval' not in words(file.stem)] or rivals
            if len(parts) > 1:
                raise UserError(
                    f'{self.path} has several annotation files for the same split: '
                    f'{", ".join(map(str, parts[:5]))}. Give the one to train on as --data, '
                    'or repeat --data for each, and give the validation file with --val-data.'
                )
            chosen[split] = parts[0]
            self.handled.add(str(parts[0]))
        return chosen

    def leave_out(self, files: Iterable[object], why: str = '', kind: str = 'unused_file') -> None:
        """Warn that `files` take no part."""
        for file in map(str, files):
            self.handled.add(file)
            self.findings.add(kind, None, f'{file} {why}'.strip())

    def note_unread(self, where: str, names: Iterable[str], kind: str = 'unread') -> None:
        """One line that lists `names` after `where`, if there are any."""
        if names := list(names):
            rest = len(names) - _NAMES_A_LINE
            more = f' and {rest:,} more' if rest > 0 else ''
            self.findings.add(kind, None, f'{where}: {", ".join(names[:_NAMES_A_LINE])}{more}')

    def note_unread_fields(self, where: str, names: Iterable[str]) -> None:
        """Columns or attributes. One that seems to turn a box, or to give a split, is a warning."""
        names = sorted(names)
        self.unread_fields.update(names)
        weighty = [one for one in names if re.search('(?i)rotat|angle|theta|split', one)]
        self.note_unread(where, weighty, 'unread_data')
        self.note_unread(where, [one for one in names if one not in weighty])

    def claim(self, found: str, written: str) -> None:
        """Record what `found` was looked for as. Raises UserError if two paths lead to it."""
        if (other := self._claims.setdefault(found, written)) != written:
            raise UserError(
                f'{self.path}: {other} and {written} are different paths, but both lead to '
                f'{found}. Restore the folders and names that they give, or correct the paths.'
            )

    def watched(self) -> list[str]:
        """Paths whose change may change what is read."""
        texts = (one for one in self.handled if not is_image(one))
        homes = list(self.folders) or [self.path.parent]
        return [*map(str, (self.path, *homes, *self.files('.json', '.csv', '.txt'))), *texts]


def with_namesakes(recognised: list[Path], files: list[Path]) -> list[Path]:
    """Add the `files` whose paths differ from a recognised one's only in the split they name.

    A damaged val.csv beside a sound train.csv must give its error, not a seeded split.
    """

    def pattern(file: Path) -> str:
        return _WORD.sub(lambda word: '*' if split_named(word[0]) else word[0], str(file))

    patterns = set(map(pattern, recognised))
    return [file for file in files if pattern(file) in patterns]


def first_bytes(path: Path) -> bytes:
    """Enough of a file to tell its format by. Nothing, if it can't be read."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return b''
    with open(path, 'rb') as file:
        return file.read(1 << 16)
