"""Pascal VOC: the devkit layout, or just XML files and images.

Coordinates are taken as written. The devkit counts from 1, but most tools that write this format
count from 0, and nothing in a file says which.
"""

import os
import re
from collections import defaultdict
from functools import cache
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from retina_plugin.data import limits
from retina_plugin.data.finder import ImageFinder
from retina_plugin.data.layout import ALL, SEARCH_DEPTH, Source, first_bytes, is_image, split_named
from retina_plugin.data.progress import progress
from retina_plugin.data.records import Draft, Kind
from retina_plugin.data.text import parse_flag, parse_number, read_lines, tidy_name
from retina_plugin.errors import UserError

DESCRIPTION = 'Pascal VOC XML files'
SUFFIXES = ('.xml',)

_CORNERS = ('xmin', 'ymin', 'xmax', 'ymax')


def find(source: Source) -> list[Path]:
    """Every XML file in a folder where at least one is an annotation."""
    tag = re.compile(rb'<annotation[\s>]', re.IGNORECASE)
    folders = _by_folder(source.files(*SUFFIXES)).values()
    chosen = (files for files in folders if any(tag.search(first_bytes(one)) for one in files))
    return [file for files in chosen for file in files]


def read(source: Source, files: list[Path]) -> dict[str, Draft]:
    finder = cache(lambda folder, split: ImageFinder(source, folder, split))
    drafts: dict[str, Draft] = {}
    found: set[str] = set()
    for split, members in _sort_into_splits(source, files).items():
        draft = drafts[split] = Draft('object')
        for file in progress(f'Reading {split} annotations', members):
            root = _parse(file)
            if root.tag == 'annotation':
                image = _find_image(finder(file.parent, split), file, root)
                found.add(image)
                _add(source, split, draft, file, root, image)
            elif file == source.path:
                raise UserError(f'{file} is not Pascal VOC: its root is <{root.tag}>.')
            else:
                source.findings.add('unused_file', None, f'{file} is not a VOC annotation')
    if source.path.is_dir():
        _note_unlabelled(source, found, {file.stem for file in files})
    return drafts


def _by_folder(files: list[Path]) -> dict[Path, list[Path]]:
    folders = defaultdict(list)
    for file in files:
        folders[file.parent].append(file)
    return folders


def _sort_into_splits(source: Source, files: list[Path]) -> dict[str, list[Path]]:
    """By the devkit's lists if there are any, and otherwise by folder name."""
    splits: dict[str, list[Path]] = defaultdict(list)
    loose: list[Path] = []
    governed: dict[tuple[tuple[str, Path], ...], list[Path]] = defaultdict(list)
    for folder, members in _by_folder(files).items():
        is_dir = source.path.is_dir()
        if is_dir and (found := _split_lists(folder, source.path)):
            governed[tuple(found.items())] += members
        else:
            split = source.split_of(folder) if is_dir else None
            (splits[split] if split else loose).extend(members)
    for lists, members in governed.items():
        by_ending, listed = _by_ending(members), set()
        for split, path in lists:
            for number, line in read_lines(path):
                where, name = f'{path}, line {number}: {line}', line.replace('\\', '/')
                endings = (e for form in (name, os.path.splitext(name)[0]) for e in _endings(form))
                fits = next((by_ending[ending] for ending in endings if ending in by_ending), [])
                if len(fits) > 1:
                    raise UserError(f'{where} could be {fits[0]} or {fits[1]}. Add its folder.')
                splits[split] += fits
                listed.update(fits)
                if not fits:
                    source.findings.add('missing_annotation', split, where)
        loose += [file for file in members if file not in listed]
    splits = {split: members for split, members in splits.items() if members}
    if not splits:
        return {source.split or ALL: loose}
    source.findings.add_many('unused_file', None, len(loose), map(str, loose))
    return splits


def _endings(path: str) -> list[str]:
    """`a/b/c`, `b/c` and `c`."""
    parts = path.split('/')
    return ['/'.join(parts[first:]) for first in range(len(parts))]


def _by_ending(files: list[Path]) -> dict[str, list[Path]]:
    """Files by each way that a list can name them: `x`, `day1/x` and so on."""
    found = defaultdict(list)
    for file in files:
        for ending in _endings(file.with_suffix('').as_posix())[-SEARCH_DEPTH:]:
            found[ending].append(file)
    return found


def _split_lists(annotations: Path, root: Path) -> dict[str, Path]:
    """ImageSets/Main/train.txt and its kin. Lists for one class, like cat_train.txt, are not."""
    above = [folder for folder in annotations.parents[1:] if folder.is_relative_to(root)]
    for parent in (annotations.parent, annotations, *above):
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


def _parse(file: Path) -> Element:
    limits.refuse_large_file(file, limits.MAX_SMALL_FILE)
    try:
        root = ElementTree.parse(file).getroot()
    except DefusedXmlException:
        raise UserError(f'{file} declares XML entities, which are refused. Remove them.') from None
    except (ParseError, ValueError, LookupError) as error:
        raise UserError(f'{file} is not valid XML: {error}.') from None
    for element in root.iter():
        element.tag = element.tag.rpartition('}')[2].lower()
    return root


def _find_image(finder: ImageFinder, file: Path, root: Element) -> str:
    """The file's own name comes first: <filename> goes stale when a pair is renamed."""
    written = _text(root, 'filename')
    if Path(written).stem == file.stem and is_image(written):
        return finder.find(written)
    return finder.search(file.stem, any_suffix=True) or finder.find(written or f'{file.stem}.jpg')


def _add(source: Source, split: str, draft: Draft, file: Path, root: Element, image: str) -> None:
    sides = (_text(root, 'size/width'), _text(root, 'size/height'))
    width, height = (parse_number(side or '0', f'{file}, <size>') for side in sides)
    row = draft.add_image(image, str(file), width, height)
    for number, entry in enumerate(root.iterfind('object'), 1):
        where = f'{file}, object {number}'
        if entry.find('bndbox') is None:
            source.findings.add('boxless_object', split, where)
            draft.dropped += 1
            continue
        name = tidy_name(_text(entry, 'name'))
        if not name:
            raise UserError(f'{where} has no <name>.')
        difficult = parse_flag(_text(entry, 'difficult'), f'{where}, <difficult>')
        xyxy = tuple(
            parse_number(_text(entry, f'bndbox/{tag}'), f'{where}, <{tag}>') for tag in _CORNERS
        )
        kind = Kind.DIFFICULT if difficult else Kind.OBJECT
        draft.add_box(row, draft.label(name), xyxy, number, kind=kind)


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or '').strip()


def _note_unlabelled(source: Source, found: set[str], stems: set[str]) -> None:
    """An image with no XML file may be full of objects, so it can't serve as background."""
    for folder in sorted({os.path.dirname(path) for path in found if os.path.isfile(path)}):
        for name in sorted(filter(is_image, os.listdir(folder))):
            path = os.path.join(folder, name)
            if path not in found and Path(name).stem not in stems and not name.startswith('.'):
                source.findings.add('unlabelled_image', None, path)
