"""YOLO: a file that names the classes and the images, and a label file for each image."""

import os
import re
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path
from typing import Any

from retina_plugin.data.labels.drafts import Box, Draft, around_centre, around_points
from retina_plugin.data.labels.finder import ImageFinder
from retina_plugin.data.labels.layout import Source, first_bytes, is_image, split_named, walk
from retina_plugin.data.labels.readers import yolo_settings
from retina_plugin.data.labels.readers.yolo_settings import NAME_FILES, locate
from retina_plugin.data.labels.records import Kind
from retina_plugin.data.labels.text import MODEL_LABELLED, parse_number, read_lines, tidy_name
from retina_plugin.errors import UserError
from retina_plugin.progress import progress

DESCRIPTION = 'a YOLO YAML file with names and train, a Darknet .data file, or classes.txt'
SUFFIXES = ('.yaml', '.yml', '.data')
FLAGS = ('class_file',)

_NOT_LABELS = {'classes', 'labels', 'readme', 'train', 'val', 'valid', 'test'}
_DOTA = 'labelTxt'  # The folder of YOLOv5's oriented boxes, which are in pixels.


def find(source: Source) -> list[Path]:
    return _with_keys(source.files('.yaml', '.yml'), rb'names|nc', rb':')


def last_resort(source: Source) -> list[Path]:
    """Darknet's files often lie beside the VOC or COCO files that they were made from."""
    if files := _with_keys(source.files('.data'), rb'names|classes', rb'='):
        return files
    names = list(yolo_settings.class_files(source, source.files(*NAME_FILES)))
    return names if names and _labelled_folders(source) else []


def read(source: Source, files: list[Path]) -> dict[str, Draft]:
    file = files[0]
    if source.images and not source.images_optional:
        raise UserError(f'--images does not apply to YOLO data: set `path` in {file} instead.')
    settings: dict[str, Any] = {}
    if file != source.path and file.suffix.lower() not in SUFFIXES:
        names, images = yolo_settings.names_in(source, files), _images_by_folder(source)
    elif len(files) > 1:
        listed = ', '.join(map(str, files[:5]))
        raise UserError(f'{source.path} has several YOLO files: {listed}. Give the one to use.')
    else:
        source.handled.add(str(file))
        settings = yolo_settings.read_settings(file)
        source.model_labelled |= settings.pop(MODEL_LABELLED, None) == 'true'
        names = yolo_settings.take_names(source, file, settings)
        images = _images_by_settings(source, file, settings)
        source.note_unread(f'Keys of {file}', (k for k in settings if k not in ('path', 'backup')))
    drafts = {
        split: _read_split(source, split, paths, names, 'kpt_shape' in settings)
        for split, paths in images.items()
        if paths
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
    stems = {
        at: {Path(n).stem for n in names if is_image(n)} for at, names in source.folders.items()
    }
    return [at for at in stems if stems[at] and stems[at].intersection(_label_files(at))]


def _images_by_folder(source: Source) -> dict[str, list[Path]]:
    return {
        split: [at / name for at in folders for name in source.folders[at] if is_image(name)]
        for split, folders in source.by_split(_labelled_folders(source)).items()
    }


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


def _read_split(
    source: Source, split: str, images: list[Path], names: dict[int, str], keypoints: bool
) -> Draft:
    files = _pair(source, split, images)
    in_pixels = {_DOTA in file.parts for file in files.values()}
    if len(in_pixels) > 1:
        raise UserError(f'{source.path}: {split} has labels both in {_DOTA} and in YOLO form.')
    draft = Draft(source, split, 'line', names.values())
    draft.relative = True not in in_pixels
    uses = Counter(names.values())
    merged = [f'{name!r}, id {id}' for id, name in names.items() if uses[name] > 1]
    source.findings.add_many('merged_class', split, len(merged), merged)
    for image in progress(f'Reading {split} labels', images):
        file = files.get(image)
        row = draft.add_image(str(image), str(file or image))
        for line, text in read_lines(file) if file else ():
            where = f'{file}, line {line}'
            if text.startswith(('#', 'imagesource:', 'gsd:')):
                continue
            if not draft.relative:
                draft.note('rotated_box', where)
                _add_oriented(draft, row, text.split(), line, where)
                continue
            id, *numbers = (parse_number(one, where, decimal_comma=True) for one in text.split())
            if id not in names:
                ids = f'{min(names, default=0)} to {max(names, default=0)}'
                raise UserError(f'{where}: there is no class {id:g}. `names` has the ids {ids}.')
            numbers = numbers[:4] if keypoints else numbers
            if len(numbers) > 5:
                draft.note('polygon', where)
            xyxy, score = _box(numbers, where)
            draft.add_box(row, draft.label(names[int(id)]), xyxy, line, score)
    return draft


def _box(numbers: list[float], where: str) -> tuple[Box, float]:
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
        return around_points(numbers), 1
    x, y, width, height, score = [*numbers, 1][:5]
    return around_centre(x, y, width, height), score


def _add_oriented(draft: Draft, row: int, cells: list[str], line: int, where: str) -> None:
    """Four corners in pixels, the class's name, and whether it is difficult."""
    difficult = len(cells) > 9 and cells[-1].isdecimal() and cells.pop() != '0'
    name = tidy_name(' '.join(cells[8:]))
    # Such exports write a hyphen for a space.
    label = draft.classes.get(name, draft.classes.get(name.replace('-', ' ')))
    if label is None:
        raise UserError(f'{where}: expected eight coordinates, then a class that is in `names`.')
    xyxy = around_points([parse_number(one, where, decimal_comma=True) for one in cells[:8]])
    draft.add_box(row, label, xyxy, line, kind=Kind.DIFFICULT if difficult else Kind.OBJECT)


def _pair(source: Source, split: str, images: list[Path]) -> dict[Path, Path]:
    """Each image's label file. Names the folders that have none, and labels with no image."""
    label_files, paired, takers = cache(_label_files), {}, dict[Path, Path]()
    stems: dict[Path, set[str]] = {}  # Of every image in a folder, even those of another split.
    for folder in dict.fromkeys(image.parent for image in images):
        stems[folder] = {one.stem for one in folder.glob('*') if is_image(one.name)}
        if stems[folder] and not label_files(folder):
            source.findings.add('no_labels', split, str(folder))
    for image in images:
        files = label_files(image.parent)
        file = files.get(image.stem) or files.get(image.stem.casefold())
        if file and (file.stem == image.stem or file.stem not in stems[image.parent]):
            paired[image] = file
            if (other := takers.setdefault(file, image)) != image:
                source.findings.add('shared_label', split, f'{file}: {other} and {image}')
    unread = {f for at in stems for f in label_files(at).values() if f.stem not in stems[at]}
    strays = (file for file in unread.difference(takers) if file.stem.lower() not in _NOT_LABELS)
    source.leave_out(
        sorted(one for one in strays if str(one) not in source.handled), 'has no image'
    )
    return paired


def _label_files(images: Path) -> dict[str, Path]:
    """Label files by stem: from the folder with `labels` for `images`, else from beside them."""
    parts = images.parts
    swaps = [at for at, part in enumerate(parts) if part.lower() in ('images', 'jpegimages')][-1:]
    names = ('labels', 'Labels', 'LABELS', _DOTA)
    folders = [Path(*parts[:at], name, *parts[at + 1 :]) for at in swaps for name in names]
    for folder in filter(Path.is_dir, [*folders, images / 'labels', images]):
        files = [file for file in folder.iterdir() if file.suffix.lower() == '.txt']
        files = [file for file in files if not file.name.startswith('.')]
        stems = (file.stem for file in files)
        is_label = (s.lower() not in _NOT_LABELS or any(images.glob(f'{s}.*')) for s in stems)
        if any(is_label) or folder == images:
            return {file.stem.casefold(): file for file in files} | {f.stem: f for f in files}
    return {}
