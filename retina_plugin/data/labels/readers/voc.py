"""Pascal VOC: the devkit layout, or just XML files and images.

Coordinates are taken as written. The devkit counts from 1, but most tools that write this format
count from 0, and nothing in a file says which.
"""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from xml.etree.ElementTree import Element

from retina_plugin.data.labels.drafts import Box, Draft, around_centre, around_points
from retina_plugin.data.labels.layout import Source, first_bytes, grouped, is_image, split_named
from retina_plugin.data.labels.listings import IMAGE_WORDS
from retina_plugin.data.labels.readers.per_image import Format, by_folder, read_each
from retina_plugin.data.labels.records import Kind
from retina_plugin.data.labels.text import (
    MODEL_LABELLED,
    parse_flag,
    parse_number,
    read_lines,
    read_xml,
    tidy_name,
)
from retina_plugin.errors import UserError

DESCRIPTION = 'Pascal VOC XML files'
SUFFIXES = ('.xml',)

_READ = {'name', 'difficult', 'bndbox', 'robndbox', 'type', 'attributes', 'rotation'}
_UNSET = ('', '0', '0.0', 'false', 'unspecified', 'unknown')


def find(source: Source) -> list[Path]:
    """Every XML file in a folder where at least one is an annotation."""
    tag = re.compile(rb'<annotation[\s>]', re.IGNORECASE)
    folders = by_folder(source.files(*SUFFIXES)).values()
    chosen = (files for files in folders if any(tag.search(first_bytes(one)) for one in files))
    return [file for files in chosen for file in files]


def read(source: Source, files: list[Path]) -> dict[str, Draft]:
    unread: set[str] = set()
    format = Format('a VOC annotation', 'object', _parse, _image_name, partial(_add, unread))
    drafts = read_each(source, files, _sort_into_splits(source, files), format)
    source.note_unread_fields(f'Tags of the objects in {source.path}', unread)
    return drafts


def _sort_into_splits(source: Source, files: list[Path]) -> dict[str, list[Path]]:
    """By the devkit's lists if there are any, and otherwise by folder name."""
    if not source.path.is_dir():
        return {source.split: files}
    splits: dict[str, list[Path]] = defaultdict(list)
    governed: dict[tuple[tuple[str, Path], ...], list[Path]] = defaultdict(list)
    lists_in = cache(_split_lists)
    for folder, members in by_folder(files).items():
        above = [parent for parent in folder.parents[1:] if parent.is_relative_to(source.path)]
        if lists := next(filter(None, map(lists_in, (folder.parent, folder, *above))), None):
            governed[tuple(lists.items())] += members
        elif split := source.split_of(folder):
            splits[split] += members
    for group, members in governed.items():
        for split, path in group:
            splits[split] += _listed(source, split, path, members)
    splits = {split: members for split, members in splits.items() if members}
    if not splits:
        return {source.split: files}
    source.leave_out(sorted(set(files).difference(*splits.values())))
    return splits


def _split_lists(parent: Path) -> dict[str, Path]:
    """ImageSets/Main/train.txt and its kin. Lists for one class, like cat_train.txt, are not."""
    for pattern in ('[Ii]mage[Ss]ets/[Mm]ain/*.txt', '[Ii]mage[Ss]ets/*.txt'):
        paths = {path.stem.lower(): path for path in sorted(parent.glob(pattern))}
        trainval = paths.pop('trainval', None)
        lists = {
            split: path
            for stem, path in paths.items()
            if stem.isalpha() and (split := split_named(stem)) and read_lines(path)
        }
        if trainval and 'train' not in lists:
            lists['train'] = trainval
            lists.pop('val', None)  # It is part of trainval, so it is not held out.
        if lists:
            return lists
    return {}


def _listed(source: Source, split: str, path: Path, files: list[Path]) -> Iterator[Path]:
    """The files that a list names, by stem and by as many folders as both have."""
    source.handled.add(str(path))
    top = len(Path(os.path.commonpath([file.parent for file in files])).parts)
    by_stem = grouped(files, lambda file: file.stem)
    for number, line in read_lines(path):
        where = f'{path}, line {number}: {line}'
        *folders, name = line.replace('\\', '/').split('/')
        if name not in by_stem and (is_image(name) or name.lower().endswith(SUFFIXES)):
            name = os.path.splitext(name)[0]
        folders = [one for one in folders if one.lower() not in (*IMAGE_WORDS, '.')][::-1]
        fits = by_stem.get(name, [])
        fits = [f for f in fits if all(map(str.__eq__, folders, f.parent.parts[top:][::-1]))]
        if len(fits) > 1:
            raise UserError(f'{where} could be {fits[0]} or {fits[1]}. Add its folder.')
        if fits and folders:
            source.claim(str(fits[0]), '/'.join([*folders[::-1], name]))
        if not fits:
            source.findings.add('missing_annotation', split, where)
        yield from fits


def _parse(file: Path) -> Element | None:
    return root if (root := read_xml(file)).tag == 'annotation' else None


def _image_name(root: Element) -> str:
    return _text(root, 'filename')


def _add(unread: set[str], draft: Draft, file: Path, root: Element, image: str) -> None:
    draft.source.model_labelled |= _text(root, MODEL_LABELLED) == 'true'
    sides = (_text(root, 'size/width'), _text(root, 'size/height'))
    width, height = (parse_number(side or '0', f'{file}, <size>') for side in sides)
    row = draft.add_image(image, str(file), width, height)
    for number, entry in enumerate(root.iterfind('object'), 1):
        where = f'{file}, object {number}'
        fields = {one.tag: ''.join(one.itertext()).strip() for one in entry if one.tag not in _READ}
        for one in entry.iterfind('attributes/attribute'):  # CVAT's.
            fields[_text(one, 'name')] = _text(one, 'value')
        rotation = fields.pop('rotation', '') or _text(entry, 'rotation') or '0'
        unread.update(tag for tag, value in fields.items() if value.lower() not in _UNSET)
        xyxy, degrees = _box(draft, entry, parse_number(rotation, f'{where}, rotation'), where)
        if not xyxy:
            draft.drop('boxless_object', where)
            continue
        name = tidy_name(_text(entry, 'name'))
        if not name:
            raise UserError(f'{where} has no <name>.')
        difficult = parse_flag(_text(entry, 'difficult'), f'{where}, <difficult>')
        kind = Kind.DIFFICULT if difficult else Kind.OBJECT
        draft.add_box(row, draft.label(name), xyxy, number, kind=kind, degrees=degrees)


def _box(draft: Draft, entry: Element, degrees: float, where: str) -> tuple[Box | None, float]:
    """The box, if the object has a shape, and the degrees by which that is turned."""

    def numbers(shape: Element, tags: str) -> list[float]:
        return [parse_number(_text(shape, tag), f'{where}, <{tag}>') for tag in tags.split()]

    if (shape := entry.find('robndbox')) is not None:  # roLabelImg's, in radians.
        x, y, w, h, angle = numbers(shape, 'cx cy w h angle')
        return around_centre(x, y, w, h), math.degrees(angle)
    if (shape := entry.find('bndbox/xmin/..')) is None:
        for shape in entry.iterfind('*/y3/..'):  # A <polygon>, or four corners.
            tags = sorted((one.tag[1:], one.tag) for one in shape if re.match(r'[xy]\d', one.tag))
            draft.note('rotated_box', where)
            return around_points(numbers(shape, ' '.join(tag for _, tag in tags))), 0
    if (shape := entry.find('bndbox')) is None:
        return None, 0
    x1, y1, x2, y2 = numbers(shape, 'xmin ymin xmax ymax')
    return (x1, y1, x2, y2), degrees


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or '').strip()
