"""Naming what is in the data and was not read."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from retina_plugin.data.labels.layout import Source, grouped, split_named

_PAPERWORK = ('readme', 'license', 'licence', 'thumbs.db', 'desktop.ini')


def note_unread_files(source: Source, splits: Collection[str]) -> None:
    """Whatever is below the user's folder and not in `source.handled`.

    It is a warning if its name gives a split that is not among `splits`, or if it was not entered.
    """
    by_folder = defaultdict(set)
    for place, name in map(os.path.split, source.handled):
        by_folder[place].add(name)
    handled: dict[Path, set[str]] = defaultdict(set)
    for place, files in by_folder.items():
        handled[Path(os.path.realpath(place.replace('\0', '')))] |= files
    in_use = {above for folder in handled for above in (folder, *folder.parents)}
    names: dict[str, bool] = {}  # Whether each is a warning.
    tops: dict[Path, Path | None] = {}  # The highest unused folder at or above each.
    for folder, listed in source.folders.items():
        real, shown = folder.resolve(), folder.relative_to(source.path)
        top = tops[folder] = None if real in in_use else tops.get(folder.parent) or shown
        left = [
            n for n in listed if n not in handled[real] and not n.lower().startswith(_PAPERWORK)
        ]
        if left and not _is_validation_data(source, folder):
            for name, parts in [(f'{top}/', shown.parts)] if top else _summary(shown, left):
                names[name] = names.get(name) or split_named(*parts) not in (None, *splits)
    for kind, warning in (('unread_data', True), ('unread', False)):
        source.note_unread(f'In {source.path}', (n for n in names if names[n] == warning), kind)
    for folder, reason in source.skipped.items():
        if folder.resolve() not in in_use:
            source.findings.add('unread_data', None, f'{folder} {reason}')


def _summary(folder: Path, files: list[str]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """A few files by name, and many of one extension by their number."""
    for suffix, paths in grouped(map(folder.joinpath, files), lambda file: file.suffix).items():
        if len(paths) > 8:
            yield f'{len(paths):,} {suffix} files such as {paths[0]}', folder.parts
        else:
            yield from ((str(path), path.parts) for path in paths)


def _is_validation_data(source: Source, folder: Path) -> bool:
    """`--val-data` is read later, and may lie inside the data."""
    other = source.options.val_data and Path(os.path.abspath(source.options.val_data))
    return bool(other and other != source.path and folder.is_relative_to(other))
