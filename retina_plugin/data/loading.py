"""From a path to a checked data set."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from retina_plugin.data import cleaning, readers
from retina_plugin.data.classes import unite
from retina_plugin.data.demo import DEMOS, demo_folder
from retina_plugin.data.findings import Findings
from retina_plugin.data.layout import ALL, Source, split_named, words
from retina_plugin.data.options import DataOptions
from retina_plugin.data.records import Draft, Kind, Split
from retina_plugin.errors import UserError

PathLike = str | os.PathLike[str]

VALIDATION_SHARE = 0.2
MAX_VALIDATION_IMAGES = 5000
_ORDER = (ALL, 'train', 'val', 'test')
_CACHE_SIZE = 4


@dataclass
class DataSet:
    """Checked annotations.

    Attributes:
        given: The splits as the files have them. Data with none has the one split 'all'.
        splits: Those, and where there is no 'val', a 'train' and 'val' that were made by seed.
            An 'all' that is named like `instances_val.json` or `test/` is also the 'test' split.
        category_ids: Each split's COCO ids by class label, where its file has them.
    """

    path: str
    format: str
    classes: list[str]
    given: dict[str, Split]
    findings: Findings
    category_ids: dict[str, dict[int, Any]]
    splits: dict[str, Split] = field(init=False)
    logged: set[str] = field(default_factory=set)  # Splits whose findings have been shown.

    def __post_init__(self) -> None:
        self._make_splits()

    @property
    def seeded_from(self) -> str | None:
        """The given split that validation images are taken out of, if any."""
        pool = next((name for name in (ALL, 'train') if name in self.given), None)
        return None if 'val' in self.given else pool

    def given_name(self, split: str) -> str:
        """The given split that holds the images of `split`."""
        return split if split in self.given else self.seeded_from or split

    def split(self, name: str) -> Split:
        """Raises UserError, listing the splits, if there is none called `name`."""
        if name not in self.splits:
            names = ', '.join(self.splits)
            hint = ' To train on one, give its file or folder.' if name == 'train' else ''
            raise UserError(f'{self.path} has no {name} split. It has: {names}.{hint}')
        return self.splits[name]

    def open_images(self, splits: Iterable[str]) -> None:
        """Check every image of `splits` that has not been, and leave out the unreadable."""
        for name in dict.fromkeys(map(self.given_name, splits)):
            checked = cleaning.open_the_rest(self.given[name], name, self.findings)
            if checked is not self.given[name]:
                self.given[name] = checked
                self._make_splits()

    def _make_splits(self) -> None:
        self.splits = dict(self.given)
        if self.seeded_from:
            pool = self.given[self.seeded_from]
            held_out = _hold_out(pool)
            for name, keep in (('train', ~held_out), ('val', held_out)):
                self.splits[name] = replace(pool.keep_images(keep), dropped=0)
        if ALL in self.given and _is_named_for_scoring(Path(self.path)):
            self.splits['test'] = self.given[ALL]
        self.splits = {name: self.splits[name] for name in _ORDER if name in self.splits}


def _is_named_for_scoring(path: Path) -> bool:
    folder, stem = (path.name, '') if path.is_dir() else (path.parent.name, path.stem)
    # People keep all their work in a folder called dev.
    folder = folder if len(words(folder)) == 1 and words(folder) != ['dev'] else ''
    return split_named(folder, stem) in ('val', 'test')


def _hold_out(split: Split) -> np.ndarray:
    """A mask of validation images. It goes by file name, so format and order don't change it."""
    names = [os.path.splitext(os.path.basename(path))[0] for path in split.images.path]
    # Roboflow names the augmented copies of one photo NAME.rf.HASH. They must stay together.
    photos = [name.partition('.rf.')[0].encode(errors='replace') for name in names]
    if len(set(photos)) * 10 < len(photos):  # Folders of frames, numbered alike.
        root = len(os.path.commonprefix(list(split.images.path)))
        photos = [path[root:].encode(errors='replace') for path in split.images.path]
    draws = np.array([hashlib.sha256(photo).hexdigest()[:16] for photo in photos], dtype='U16')
    has_objects = split.count_by_image(split.boxes.kind == Kind.OBJECT) > 0
    share = min(VALIDATION_SHARE, MAX_VALIDATION_IMAGES / max(len(split), 1))
    chosen: list[str] = []
    for group, at_least in ((has_objects, 1), (~has_objects, 0)):
        ranked = np.unique(draws[group])
        chosen.extend(ranked[: max(round(share * len(ranked)), at_least * (len(ranked) > 1))])
    return np.isin(draws, chosen)


_cache: dict[tuple, tuple[DataSet, list[str], int]] = {}


def load_data(path: PathLike, **options: Any) -> DataSet:
    """Read a data set as it was exported. The result is reused until its files change.

    Args:
        path: A folder, an annotation file, 'demo' or 'demo-imbalanced'.
        options: The fields of `DataOptions`.

    Raises:
        UserError: It is not there, or can't be read without guessing.
    """
    how = DataOptions(**options)
    main, folder = _locate(path), _absolute(how.images) if how.images else None
    other = _locate(how.val_data) if how.val_data else None
    if folder and not folder.is_dir():
        raise UserError(f'There is no folder of images at {folder}.')
    key = (main, folder, other, repr(replace(how, images=None, val_data=None)))
    if key in _cache and _stamp(_cache[key][1]) == _cache[key][2]:
        return _cache[key][0]
    source = Source(main, folder, options=how)
    data = _load(source, how.format, other)
    watched = [*{*source.watched(), str(other), *_files_behind(data)}]
    _cache.pop(key, None)
    _cache[key] = data, watched, _stamp(watched)
    if len(_cache) > _CACHE_SIZE:
        del _cache[next(iter(_cache))]
    return data


def _load(source: Source, format: str | None, val_data: Path | None) -> DataSet:
    findings = source.findings
    source.split = 'train' if val_data else None
    format, drafts = readers.read(source, format)
    if val_data:
        drafts['val'] = _read_validation(source, format, val_data)
    drafts = {name: drafts[name] for name in _ORDER if name in drafts}
    classes, labels = unite(list(drafts.values()), findings)
    given, category_ids = {}, {}
    for (name, draft), lookup in zip(drafts.items(), labels):
        given[name] = cleaning.clean(draft.to_split(lookup), name, draft.relative, findings)
        ids = draft.category_ids.items()
        category_ids[name] = {int(lookup[draft.classes[one]]): id for one, id in ids}
    data = DataSet(str(source.path), format, classes, given, findings, category_ids)
    if data.seeded_from:
        held_out, whole = len(data.splits['val']), len(given[data.seeded_from])
        example = f'{held_out:,} of {whole:,} images are held out; --val-data names another'
        findings.add('seeded_split', None, example)
    return data


def _read_validation(main: Source, format: str, path: Path) -> Draft:
    source = replace(main, path=path, split='val', images_optional=True)
    _, drafts = readers.read(source, None, preferred=format)
    if 'val' not in drafts and len(drafts) > 1:
        raise UserError(
            f'{path} has the splits {", ".join(drafts)} but no val. Give --val-data the file or '
            'folder of the one to validate on.'
        )
    return drafts['val'] if 'val' in drafts else next(iter(drafts.values()))


def _locate(path: PathLike) -> Path:
    if path in DEMOS:
        return demo_folder(DEMOS[str(path)])
    if not os.path.exists(_absolute(path)):
        raise UserError(
            f'There is no data at {path}. Give --data a COCO, Pascal VOC, CSV or YOLO data set '
            '(its folder or its annotation file), or try --data demo.'
        )
    return _absolute(path)


def _absolute(path: PathLike) -> Path:
    # Not resolve(): YOLO finds labels by the names of linked folders, not of their targets.
    return Path(os.path.abspath(os.path.expanduser(path)))


def _files_behind(data: DataSet) -> set[str]:
    files: set[str] = set()
    for split in data.given.values():
        sources = set(split.images.source)
        files |= sources | set(map(os.path.dirname, [*sources, *split.images.path]))
        if len(split) <= cleaning.OPEN_AT_ONCE:
            files.update(split.images.path)
    return files


def _stamp(paths: list[str]) -> int:
    found = (os.stat(path) for path in paths if os.path.exists(path))
    return hash(tuple((status.st_mtime_ns, status.st_size) for status in found))
