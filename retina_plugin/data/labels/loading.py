"""From one or more paths to a checked data set."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from retina_plugin.data.demo import DEMOS, demo_folder
from retina_plugin.data.labels import cleaning
from retina_plugin.data.labels.checks import lost_images
from retina_plugin.data.labels.classes import unite
from retina_plugin.data.labels.drafts import Draft
from retina_plugin.data.labels.joining import JoinedData
from retina_plugin.data.labels.layout import ALL, Source
from retina_plugin.data.labels.options import DataOptions
from retina_plugin.data.labels.splits import ORDER, DataSet
from retina_plugin.errors import UserError

PathLike = str | os.PathLike[str]

_CACHE_SIZE = 4
_cache: dict[tuple, tuple[DataSet, list[str], int]] = {}


def load_data(
    path: PathLike | Sequence[PathLike],
    *,
    whole: bool = False,
    hold_out: bool = True,
    **options: Any,
) -> DataSet:
    """Read a data set as it was exported. The result is reused until its files change.

    Args:
        path: A folder, an annotation file, 'demo' or 'demo-imbalanced', or several to join.
        whole: Data with no splits is only used whole, so nothing is held out of it.
        hold_out: Make a validation split if there is none. A run that never validates needs none.
        options: The fields of `DataOptions`.

    Raises:
        UserError: It is not there, or can't be read without guessing.
    """
    how = DataOptions(**options)
    given = [path] if isinstance(path, str | os.PathLike) else path
    if not given:
        raise UserError('The list of data sets is empty.')
    paths = tuple(dict.fromkeys(map(_locate, given)))
    folder = _absolute(how.images) if how.images else None
    other = _locate(how.val_data) if how.val_data else None
    fixes = tuple(map(_locate, how.corrections or ()))
    if folder and not folder.is_dir():
        raise UserError(f'There is no folder of images at {folder}.')
    settings = repr(replace(how, images=None, val_data=None))
    key = (paths, folder, other, fixes, whole, hold_out, settings)
    if key in _cache and _stamp(_cache[key][1]) == _cache[key][2]:
        return _cache[key][0]
    # --format and --images settle what a set leaves open, and need not suit each of several.
    several = len(paths) > 1
    sources = [Source(path, folder, images_optional=several, options=how) for path in paths]
    parts = [_load(source, several, other, whole, hold_out) for source in sources[:1]]
    parts += [_load(source, several, None, whole, hold_out) for source in sources[1:]]
    own = replace(how, val_data=None)
    sources += [Source(fix, folder, images_optional=True, options=own) for fix in fixes]
    corrections = list(map(_load_corrections, sources[len(paths) :]))
    joined = several or how.rename or how.leave_out or corrections
    data = JoinedData(parts, how, corrections) if joined else parts[0]
    behind = map(_files_behind, parts + corrections)
    files = {str(other)}.union(*(one.watched() for one in sources), *behind)
    watched = list(files)
    _cache.pop(key, None)
    _cache[key] = data, watched, _stamp(watched)
    if len(_cache) > _CACHE_SIZE:
        del _cache[next(iter(_cache))]
    return data


def _load(
    source: Source, one_of_several: bool, val_data: Path | None, whole: bool, hold_out: bool
) -> DataSet:
    findings = source.findings
    format = source.options.format
    source.split = 'train' if source.options.val_data else ALL
    format, drafts = _read(source, None if one_of_several else format, preferred=format)
    if source.options.val_data:
        drafts.pop('val', None)
    if val_data:
        drafts['val'] = _read_validation(source, format, val_data)
    drafts = {name: drafts[name] for name in ORDER if name in drafts}
    classes, labels = unite(list(drafts.values()), findings)
    given = {}
    category_ids = {}
    for (name, draft), lookup in zip(drafts.items(), labels):
        given[name] = cleaning.clean(draft.to_split(lookup), name, draft.relative, findings)
        ids = draft.category_ids.items()
        category_ids[name] = {int(lookup[draft.classes[one]]): id for one, id in ids}
    data = DataSet(
        str(source.path),
        format,
        classes,
        given,
        findings,
        category_ids,
        whole=whole,
        hold_out=hold_out,
    )
    data.model_labelled = source.model_labelled
    trains_whole = source.options.val_data or (one_of_several and data.model_labelled)
    if data.seeded_from and not trains_whole:
        held_out = len(data.splits['val'])
        count = len(given[data.seeded_from])
        where = f' of {source.path}' if one_of_several else ''
        example = f'{held_out:,} of {count:,} images{where} are held out; --val-data names another'
        findings.add('seeded_split', None, example)
    return data


def _load_corrections(source: Source) -> DataSet:
    data = _load(source, one_of_several=True, val_data=None, whole=True, hold_out=False)
    data.open_images(list(data.given))
    for name in data.given:
        if problem := lost_images(data, name):
            raise UserError(problem)
    return data


def _read(
    source: Source, format: str | None, preferred: str | None
) -> tuple[str, dict[str, Draft]]:
    # Imported here, so that a stock config that only registers our parts loads no reader.
    from retina_plugin.data.labels import readers

    return readers.read(source, format, preferred)


def _read_validation(main: Source, format: str, path: Path) -> Draft:
    source = replace(main, path=path, split='val', images_optional=True)
    _, drafts = _read(source, None, preferred=format)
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
            f'There is no data at {path}. Give --data the folder or the annotation file of a '
            'data set, or try --data demo.'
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
