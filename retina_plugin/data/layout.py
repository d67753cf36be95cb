"""The folder and file names that data sets go by."""

import os
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from retina_plugin.data.findings import Findings
from retina_plugin.data.options import DataOptions
from retina_plugin.errors import UserError

ALL = 'all'  # The one split of data that has none of its own.
IMAGE_SUFFIXES = (
    '.jpg',
    '.jpeg',
    '.png',
    '.bmp',
    '.tif',
    '.tiff',
    '.webp',
    '.jfif',
    '.ppm',
    '.pgm',
)
SEARCH_DEPTH = 4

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
    for name in reversed(names):
        for word in words(name):
            if word in _SPLIT_WORDS:
                return _SPLIT_WORDS[word]
    return None


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def _is_text(name: str | Path) -> bool:
    return str(name).lower().endswith(('.json', '.xml', '.csv', '.tsv', '.yaml', '.yml', '.txt'))


def walk(root: Path, depth: int | None = None) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with its file names, sorted, through links but never round a loop of them."""
    pending: deque[tuple[Path, tuple[str, ...]]] = deque([(root, ())])
    while pending:
        folder, above = pending.popleft()
        real = os.path.realpath(folder)
        if real in above or (above and not os.access(folder, os.R_OK)):
            continue
        files: list[str] = []
        folders: list[str] = []
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.name.startswith(('.', '__MACOSX')):
                    (folders if entry.is_dir() else files).append(entry.name)
        yield folder, sorted(files)
        if depth is None or len(above) < depth:
            pending.extend((folder / name, (*above, real)) for name in sorted(folders))


@dataclass
class Source:
    """What a reader is given: the user's path, and where to put what it notices."""

    path: Path
    images: Path | None = None
    findings: Findings = field(default_factory=Findings)
    split: str | None = None  # The name that data with no splits of its own goes by.
    images_optional: bool = False  # `images` was given for other data, so look nearby too.
    options: DataOptions = field(default_factory=DataOptions)

    def files(self, *suffixes: str) -> list[Path]:
        """The path itself, or the files below it, that end in one of `suffixes`."""
        return [path for path in self._files if path.suffix.lower() in suffixes]

    def split_of(self, file: Path) -> str | None:
        """The split that `file` is in, going by the names between the user's path and it."""
        return split_named(*file.relative_to(self.path).parts)

    def one_file_a_split(self, files: Iterable[Path]) -> dict[str, Path]:
        """Sort files that each describe a whole split. Raises UserError if that is unclear."""
        groups: dict[str | None, list[Path]] = defaultdict(list)
        for file in files:
            groups[self.split_of(file)].append(file)
        if set(groups) == {None}:
            groups = {self.split or ALL: groups[None]}
        unused = groups.pop(None, [])
        for name, rivals in groups.items():
            parts = [file for file in rivals if 'trainval' not in words(file.stem)]
            groups[name] = parts = parts or rivals
            unused += [file for file in rivals if file not in parts]
            if len(parts) > 1:
                raise UserError(
                    f'{self.path} has several annotation files for the same split: '
                    f'{", ".join(map(str, parts[:5]))}. Give the training file as the data, '
                    'and the validation file with --val-data.'
                )
        self.findings.add_many('unused_file', None, len(unused), map(str, unused))
        return {name: group[0] for name, group in groups.items() if name}

    def watched(self) -> list[str]:
        """Files that a reader may have consulted, such as class maps and lists of images."""
        near = [] if self.path.is_dir() else filter(_is_text, self.path.parent.iterdir())
        return [str(path) for path in (self.path, *self._files, *near)]

    @cached_property
    def _files(self) -> list[Path]:
        if not self.path.is_dir():
            return [self.path]
        return [
            folder / name
            for folder, names in walk(self.path, SEARCH_DEPTH)
            for name in names
            if _is_text(name)
        ]


def with_namesakes(recognised: list[Path], files: list[Path]) -> list[Path]:
    """Add the `files` whose paths differ from a recognised one's only in the split they name.

    A damaged val.csv beside a sound train.csv must give its error, not a seeded split.
    """

    def pattern(file: Path) -> str:
        return _WORD.sub(lambda word: '*' if split_named(word[0]) else word[0], str(file))

    patterns = set(map(pattern, recognised))
    return [file for file in files if pattern(file) in patterns]


def first_bytes(path: Path) -> bytes:
    """Enough of a file to tell its format by."""
    with open(path, 'rb') as file:
        return file.read(1 << 16)
