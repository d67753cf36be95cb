"""What describes YOLO data: Ultralytics' YAML file, Darknet's .data file, or a file of names."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from retina_plugin import limits
from retina_plugin.data.labels.layout import Source, split_named
from retina_plugin.data.labels.readers import class_file
from retina_plugin.data.labels.readers.class_file import WAY_OUT, class_files, read_classes
from retina_plugin.data.labels.text import open_text, read_lines, tidy_name
from retina_plugin.errors import UserError

NAME_FILES = ('classes.txt', '.names', '.labels')


def read_settings(file: Path) -> dict[str, Any]:
    """The keys that are set, in lower case. Raises UserError if one is given twice."""
    if file.suffix.lower() == '.data':
        lines = (line.partition('=') for _, line in read_lines(file) if line[0] not in '#;')
        settings = _once(file, ((key.strip(), value.strip()) for key, _, value in lines))
        settings.pop('eval', None)  # In Darknet it names a metric.
        settings['nc'] = settings.pop('classes', '')
    else:
        settings = _read_yaml(file)
    unset = ('', '~', 'null', 'None')
    return _once(file, ((key.lower(), one) for key, one in settings.items() if one not in unset))


def take_splits(settings: dict[str, Any]) -> dict[str, Any]:
    """Take each split's entry out of `settings`. A second key for the same split stays."""
    splits = {}
    for key in sorted(settings, key=lambda key: split_named(key) != key):
        split = split_named(key) if key.isalpha() and key != 'trainval' else None
        if split and split not in splits:
            splits[split] = settings.pop(key)
    return splits


def take_names(source: Source, file: Path, settings: dict[str, Any]) -> dict[int, str]:
    """Take the class names, by id, out of `settings`."""
    names, written = settings.pop('names', None), settings.pop('nc', None)
    count = class_file.class_id(str(written))
    if written is not None and not 0 < (count or 0) <= limits.MAX_CLASSES:
        raise UserError(f'{file}: the number of classes must be from 1 to {limits.MAX_CLASSES:,}.')
    listed = [locate(names, bases_of(source, file, settings))] if isinstance(names, str) else []
    if name_file := next(iter(class_files(source, filter(Path.is_file, listed))), None):
        source.handled.add(str(name_file))
        names = {str(id): name for id, name in read_classes(name_file, count=count).items()}
    elif count and (names is None or (listed and source.options.class_file)):
        names = [f'class_{id}' for id in range(count)]  # As Ultralytics calls them.
        source.findings.add('class_file', None, f'{file} has no names; --class-file gives them')
    if isinstance(names, list):
        names = {str(id): name for id, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        id.isdecimal() and isinstance(name, str) and name.strip() for id, name in names.items()
    ):
        raise UserError(
            f'{file}: `names` must list the class names, map 0, 1, ... to them, or be a file '
            'of them that exists. --class-file gives such a file too.'
        )
    if count and count != len(names):
        raise UserError(f'{file}: nc is {count}, but there are {len(names)} names.')
    return dict(sorted(_once(file, ((int(id), tidy_name(names[id])) for id in names)).items()))


def names_in(source: Source, files: list[Path]) -> dict[int, str]:
    """The names of data that has only files of names. Raises UserError unless they agree."""
    chosen = list(class_files(source, files))
    lists = [read_classes(file) for file in chosen]
    if not lists or not lists[0] or lists.count(lists[0]) < len(lists):
        raise UserError(
            f'{source.path} needs one list of class names, but has {", ".join(map(str, files))}. '
            'Give the one to use with --class-file.'
        )
    source.handled.update(map(str, chosen))
    source.findings.add('class_file', None, f'{chosen[0]}; {WAY_OUT.partition(",")[0]}')
    return lists[0]


def bases_of(source: Source, file: Path, settings: dict[str, Any]) -> list[Path]:
    """The folders that the file's paths may start from."""
    root = settings.get('path', '')
    if not isinstance(root, str):
        raise UserError(f'{file}: `path` must be a path.')
    bases = [Path(os.path.normpath(file.parent / _as_path(root))), file.parent]
    darknet = file.suffix.lower() == '.data' and source.path.is_dir()  # It runs above cfg/.
    return [*bases, source.path] if darknet else bases


def locate(entry: str, bases: list[Path], within: Path | None = None) -> Path:
    """Exports keep the paths of where they were made, so leading folders may have to go."""
    paths = [path for path in readings(entry, bases) if not within or path.is_relative_to(within)]
    return next(filter(os.path.exists, paths), readings(entry, bases)[0])


def readings(entry: str, bases: list[Path]) -> list[Path]:
    """Where `entry` may be, as written first."""
    parts = _as_path(entry).parts
    # The folder that names the split has to stay, or one split's images could serve as another's.
    named = [position for position, part in enumerate(parts) if split_named(part)]
    tails = (parts[first:] for first in range(named[-1] + 1 if named else max(len(parts), 1)))
    return [Path(os.path.normpath(base.joinpath(*tail))) for tail in tails for base in bases]


def _as_path(text: str) -> Path:
    return Path(os.path.expanduser(re.sub(r'[\\\0]', '/', text)))


def _read_yaml(file: Path) -> dict[str, Any]:
    # The base loader builds only text, lists and maps, so a class called `no` is not False.
    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> dict:
            mapping = super().construct_mapping(node, deep)
            _once(file, self.construct_pairs(node, deep))
            return mapping

    with open_text(file, limits.MAX_YAML_FILE) as text:
        try:
            settings = yaml.load(text, Loader)
        except (yaml.YAMLError, RecursionError) as error:
            raise UserError(f'{file} is not valid YAML: {error}') from None
    if not isinstance(settings, dict):
        raise UserError(f'{file} is not a YOLO file: that has the keys names, train and val.')
    return settings


def _once(file: Path, pairs: Iterable[tuple[Any, Any]]) -> dict:
    found: dict = {}
    for key, value in pairs:
        if (other := found.setdefault(key, value)) != value:
            what = f'id {key}' if str(key).isdecimal() else f'`{key}`'
            values = ' and as '.join(repr(one) for one in (other, value) if isinstance(one, str))
            raise UserError(f'{file}: {what} is given twice{values and ", as "}{values}. Keep one.')
    return found
