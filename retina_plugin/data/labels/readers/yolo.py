"""YOLO: a file that names the classes and the images, and a label file for each image."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from retina_plugin.data.labels.drafts import Draft
from retina_plugin.data.labels.finder import ImageFinder
from retina_plugin.data.labels.layout import Source, first_bytes, is_image, split_named
from retina_plugin.data.labels.readers import yolo_settings
from retina_plugin.data.labels.readers.yolo_labels import read_split
from retina_plugin.data.labels.readers.yolo_pairs import (
    Pairs,
    has_label_files,
    images_for,
    label_folders,
    labels_for,
)
from retina_plugin.data.labels.readers.yolo_settings import NAME_FILES, locate
from retina_plugin.data.labels.text import MODEL_LABELLED, read_lines
from retina_plugin.errors import UserError
from retina_plugin.runtime.inputs import walk

DESCRIPTION = 'a YOLO YAML file with names and train, a Darknet .data file, or classes.txt'
SUFFIXES = ('.yaml', '.yml', '.data')
FLAGS = ('class_file',)


def find(source: Source) -> list[Path]:
    return _with_keys(source.files('.yaml', '.yml'), rb'names|nc', rb':')


def last_resort(source: Source) -> list[Path]:
    """Darknet's files often lie beside the VOC or COCO files that they were made from."""
    if files := _with_keys(source.files('.data'), rb'names|classes', rb'='):
        return files
    names = list(yolo_settings.class_files(source, source.files(*NAME_FILES)))
    has_labels = names and (_labelled_folders(source) or label_folders(source))
    return names if has_labels else []


def read(source: Source, files: list[Path]) -> dict[str, Draft]:
    file = files[0]
    settings: dict[str, Any] = {}
    if file != source.path and file.suffix.lower() not in SUFFIXES:
        names = yolo_settings.names_in(source, files)
        pairs = _pairs_by_folder(source)
    elif source.images and not source.images_optional:
        raise UserError(f'--images does not apply to YOLO data: set `path` in {file} instead.')
    elif len(files) > 1:
        listed = ', '.join(map(str, files[:5]))
        raise UserError(f'{source.path} has several YOLO files: {listed}. Give the one to use.')
    else:
        source.handled.add(str(file))
        settings = yolo_settings.read_settings(file)
        source.model_labelled |= settings.pop(MODEL_LABELLED, None) == 'true'
        names = yolo_settings.take_names(source, file, settings)
        images = _images_by_settings(source, file, settings)
        pairs = {split: labels_for(source, split, paths) for split, paths in images.items()}
        source.note_unread(f'Keys of {file}', (k for k in settings if k not in ('path', 'backup')))
    drafts = {
        split: read_split(source, split, paired, names, 'kpt_shape' in settings)
        for split, paired in pairs.items()
        if paired
    }
    if not drafts:
        raise UserError(f'{file} names no images. Set `train` to their folder.')
    return drafts


def _with_keys(files: list[Path], classes: bytes, sign: bytes) -> list[Path]:
    key = rb'(?im)(^|\xbf|[\r{,])\s*"?(%b)"?\s*%b'
    keys = [key % (names, sign) for names in (classes, rb'train|val|valid|validation')]
    return [file for file in files if all(re.search(one, first_bytes(file)) for one in keys)]


def _labelled_folders(source: Source) -> list[Path]:
    """Those in which some image has a label file."""
    return [
        folder
        for folder, names in source.folders.items()
        if has_label_files(folder, list(filter(is_image, names)))
    ]


def _pairs_by_folder(source: Source) -> dict[str, Pairs]:
    """Images lead to their labels where they lie together. Otherwise labels lead to images."""
    images_are_elsewhere = source.images and not source.images_optional
    if images_are_elsewhere or not (labelled := _labelled_folders(source)):
        splits = source.by_split(label_folders(source))
        return {split: images_for(source, split, folders) for split, folders in splits.items()}
    pairs = {}
    for split, folders in source.by_split(labelled).items():
        images = [at / name for at in folders for name in source.folders[at] if is_image(name)]
        pairs[split] = labels_for(source, split, images)
    return pairs


def _images_by_settings(source: Source, file: Path, settings: dict) -> dict[str, list[Path]]:
    """Each split is folders, text lists of images, or images."""
    bases = yolo_settings.bases_of(source, file, settings)
    images: dict[str, list[Path]] = defaultdict(list)
    places: list[Path] = []
    for split, entries in yolo_settings.take_splits(settings).items():
        entries = entries if isinstance(entries, list) else [entries]
        if not all(isinstance(entry, str) for entry in entries):
            raise UserError(f'{file}: `{split}` must be a path or a list of them.')
        lists = {file: list(filter(is_image, entries))}
        for entry in (one for one in entries if not is_image(one)):
            places.append(path := _place(source, file, split, entry, bases))
            if path.is_file():
                lists[path] = [line for _, line in read_lines(path)]
            for folder, names in walk(path, skipped=source.skipped) if path.is_dir() else ():
                images[split] += [folder / name for name in names if is_image(name)]
        for listing, names in lists.items():
            source.handled.add(str(listing))
            if names:
                finder = ImageFinder(source, listing, split, names, bases)
                images[split] += [Path(finder.find(os.path.expanduser(one))) for one in names]
    for path in dict.fromkeys(other for place in places for other in _other_splits(place, file)):
        if path not in places and (named := _split_in(path, file)) not in images:
            source.leave_out([path], f'is not in {file}: add it there as `{named}`', 'unread_data')
    return images


def _place(source: Source, file: Path, split: str, entry: str, bases: list[Path]) -> Path:
    path = locate(entry, bases)
    if not path.exists():
        near = (o for one in yolo_settings.readings(entry, bases) for o in _other_splits(one, file))
        there = next((other for other in near if _split_in(other, file) == split), None)
        hint = f' There is {there}: write that if it is meant.' if there else ''
        if split == 'train':
            raise UserError(f'{file}: `train` is {entry}, but there is nothing at {path}.{hint}')
        source.findings.add('missing_split', None, f'{file}: {split} is {entry}.{hint}')
        return path
    as_written = path in yolo_settings.readings(entry, bases)[: len(bases)]
    source.claim(str(path), str(path) if as_written else entry)
    copy = locate(entry, [file.parent], within=file.parent)  # The file may have been copied.
    if not path.is_relative_to(file.parent) and copy.exists() and not copy.samefile(path):
        source.findings.add('rival_images', split, f'{path} is used, as {file} says, not {copy}')
    return path


def _split_in(path: Path, file: Path) -> str | None:
    return split_named(*Path(os.path.relpath(path, file.parent)).parts)


def _other_splits(path: Path, file: Path) -> list[Path]:
    """What is there and differs from `path` in the name that gives its split."""
    part = next((one for one in (path, *path.parents) if split_named(one.name)), None)
    if not part or part in file.parents or not os.access(part.parent, os.R_OK | os.X_OK):
        return []
    beside = part.parent.glob('*' + part.suffix * (part == path))
    others = (one / path.relative_to(part) for one in sorted(beside) if split_named(one.name))
    return [one for one in others if (one.is_file() if path.suffix == '.txt' else one.is_dir())]
