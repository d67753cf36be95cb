"""YOLO: a YAML file that names the classes and the images, and a label file for each image."""

import os
import re
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from retina_plugin.data import limits
from retina_plugin.data.layout import Source, first_bytes, is_image, split_named, walk
from retina_plugin.data.progress import progress
from retina_plugin.data.records import Draft
from retina_plugin.data.text import open_text, parse_number, read_lines, tidy_name
from retina_plugin.errors import UserError

DESCRIPTION = 'a YOLO YAML file with names and train'
SUFFIXES = ('.yaml', '.yml')

_NOT_LABELS = {'classes', 'labels', 'readme', 'train', 'val', 'valid', 'test'}


def find(source: Source) -> list[Path]:
    keys = (
        rb'(?im)(^|\xbf|[\r{,])\s*"?(names|nc)"?\s*:',
        rb'(?im)(^|\xbf|[\r{,])\s*"?(train|val)"?\s*:',
    )
    files = source.files(*SUFFIXES)
    return [file for file in files if all(re.search(key, first_bytes(file)) for key in keys)]


def read(source: Source, files: list[Path]) -> dict[str, Draft]:
    if len(files) > 1:
        listed = ', '.join(map(str, files[:5]))
        raise UserError(f'{source.path} has several YOLO files: {listed}. Give the one to use.')
    [file] = files
    if source.images and not source.images_optional:
        raise UserError(f'--images does not apply to YOLO data: set `path` in {file} instead.')
    settings = _settings(file)
    names = _names(file, settings)
    drafts = {}
    for key, entries in settings.items():
        split = split_named(key) if key.isalpha() and key != 'trainval' else None
        images = _images(source, file, settings, split, entries) if split else []
        if split and images:
            drafts[split] = _read_split(source, split, images, names, 'kpt_shape' in settings)
    if not drafts:
        raise UserError(f'{file} names no images. Set `train` to their folder.')
    return drafts


def _settings(file: Path) -> dict[str, Any]:
    with open_text(file, limits.MAX_YAML_FILE) as text:
        try:
            # This loader builds only text, lists and maps, so a class called `no` is not False.
            settings = yaml.load(text, yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            raise UserError(f'{file} is not valid YAML: {error}') from None
    if not isinstance(settings, dict):
        raise UserError(f'{file} is not a YOLO file: that has the keys names, train and val.')
    unset = ('', '~', 'null', 'None')
    return {key.lower(): value for key, value in settings.items() if value not in unset}


def _names(file: Path, settings: dict[str, Any]) -> dict[int, str]:
    """Class names by id."""
    names, count = settings.get('names'), settings.get('nc')
    if isinstance(names, list):
        names = {str(id): name for id, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        id.isdecimal() and isinstance(name, str) and name.strip() for id, name in names.items()
    ):
        raise UserError(f'{file}: `names` must list the class names, or map 0, 1, ... to them.')
    if isinstance(count, str) and parse_number(count, f'{file}, nc') != len(names):
        raise UserError(f'{file}: nc is {count}, but there are {len(names)} names.')
    return {int(id): tidy_name(names[id]) for id in sorted(names, key=int)}


def _images(source: Source, file: Path, settings: dict, split: str, entries: Any) -> list[Path]:
    """The images under a split's folders, or in its text lists."""
    entries, root = entries if isinstance(entries, list) else [entries], settings.get('path', '')
    if not all(isinstance(entry, str) for entry in [root, *entries]):
        raise UserError(f'{file}: `path` must be a path, and `{split}` a path or a list of them.')
    bases = [file.parent / os.path.expanduser(root.replace('\\', '/')), file.parent]
    images = []
    for entry in entries:
        path = _locate(entry, bases)
        if not path.is_relative_to(file.parent):  # The file may have been copied with its data.
            copy = _locate(entry, [file.parent], within=file.parent)
            if path.exists() and copy.exists() and not copy.samefile(path):
                example = f'{path} is used, as {file} says, not {copy}'
                source.findings.add('rival_images', split, example)
        if path.is_dir():
            images += [at / name for at, names in walk(path) for name in names if is_image(name)]
        elif path.is_file():
            images += [_locate(line, [path.parent, *bases]) for _, line in read_lines(path)]
        elif split == 'train':
            raise UserError(f'{file}: `train` is {entry}, but there is nothing at {path}.')
        else:
            source.findings.add('missing_split', None, f'{file}: {split} is {entry}')
    return images


def _locate(entry: str, bases: list[Path], within: Path | None = None) -> Path:
    """Exports keep the paths of where they were made, so leading folders may have to go."""
    parts = Path(os.path.expanduser(entry.replace('\\', '/'))).parts
    # The folder that names the split has to stay, or one split's images could serve as another's.
    named = [position for position, part in enumerate(parts[:-1]) if split_named(part)]
    last = len(parts) - 1 if split_named(*parts[-1:]) or not named else named[-1]
    tails = (parts[first:] for first in range(max(last, 0) + 1))
    paths = [Path(os.path.normpath(base.joinpath(*tail))) for tail in tails for base in bases]
    allowed = (path for path in paths if not within or path.is_relative_to(within))
    return next(filter(os.path.exists, allowed), paths[0])


def _read_split(
    source: Source, split: str, images: list[Path], names: dict[int, str], keypoints: bool
) -> Draft:
    draft = Draft('line', relative=True)
    draft.declares_classes = True
    labels = {id: draft.label(name) for id, name in names.items()}
    uses = Counter(names.values())
    for id, name in names.items():
        if uses[name] > 1:
            source.findings.add('merged_class', split, f'{name!r}, id {id}')
    label_files, read = cache(_label_files), set()
    for image in progress(f'Reading {split} labels', images):
        files = label_files(image.parent)
        file = files.get(image.stem) or files.get(image.stem.casefold())
        row = draft.add_image(str(image), str(file or image))
        read.add(file)
        for line, text in read_lines(file) if file else ():
            if text.startswith('#'):
                continue
            where = f'{file}, line {line}'
            number, *numbers = (
                parse_number(one, where, decimal_comma=True) for one in text.split()
            )
            if number not in labels:
                ids = f'{min(names, default=0)} to {max(names, default=0)}'
                raise UserError(
                    f'{where}: there is no class {number:g}. `names` has the ids {ids}.'
                )
            numbers = numbers[:4] if keypoints else numbers
            if len(numbers) > 5:
                source.findings.add('polygon', split, where)
            xyxy, score = _box(numbers, where)
            draft.add_box(row, labels[int(number)], xyxy, line, score)
    folders = {image.parent for image in images}
    _note_strays(source, folders, {f for at in folders for f in label_files(at).values()} - read)
    return draft


def _box(numbers: list[float], where: str) -> tuple[tuple[float, ...], float]:
    """Corners in 0..1 and a score, from `cx cy w h`, `cx cy w h score` or a polygon."""
    if len(numbers) < 4 or (len(numbers) > 5 and len(numbers) % 2):
        raise UserError(f'{where}: expected a class id, then x centre, y centre, width and height.')
    coordinates = numbers if len(numbers) > 5 else numbers[:4]
    if any(2 <= value < float('inf') for value in coordinates):
        raise UserError(
            f'{where} has coordinates in pixels, but YOLO labels are normalised to 0..1. '
            "Divide them by the image's width and height."
        )
    if len(numbers) > 5:
        xs, ys = numbers[::2], numbers[1::2]
        return (min(xs), min(ys), max(xs), max(ys)), 1
    x, y, width, height, score = [*numbers, 1][:5]
    return (x - width / 2, y - height / 2, x + width / 2, y + height / 2), score


def _label_files(images: Path) -> dict[str, Path]:
    """Label files by stem: from the folder with `labels` for `images`, else from beside them."""
    parts = images.parts
    swaps = [at for at, part in enumerate(parts) if part.lower() in ('images', 'jpegimages')][-1:]
    names = ('labels', 'Labels', 'LABELS')
    folders = [Path(*parts[:at], name, *parts[at + 1 :]) for at in swaps for name in names]
    for folder in filter(Path.is_dir, [*folders, images / 'labels', images]):
        files = [file for file in folder.iterdir() if file.suffix.lower() == '.txt']
        files = [file for file in files if not file.name.startswith('.')]
        if files:
            return {file.stem.casefold(): file for file in files} | {f.stem: f for f in files}
    return {}


def _note_strays(source: Source, folders: set[Path], unread: set[Path]) -> None:
    """Labels whose image is gone. Those of images that only another split lists are fine."""
    stems = {
        file.stem for at in folders if at.is_dir() for file in at.iterdir() if is_image(file.name)
    }
    for file in sorted(unread):
        if file.stem not in stems and file.stem.lower() not in _NOT_LABELS:
            source.findings.add('unused_file', None, f'{file} has no image')
