"""CSV: keras-retinanet's `path,x1,y1,x2,y2,class` and class map, or any order under a header."""

import re
from itertools import chain, islice
from pathlib import Path

from retina_plugin.data.classes import match_names
from retina_plugin.data.finder import ImageFinder
from retina_plugin.data.layout import (
    Source,
    first_bytes,
    is_image,
    split_named,
    with_namesakes,
    words,
)
from retina_plugin.data.progress import progress
from retina_plugin.data.readers import table
from retina_plugin.data.records import Draft, Kind
from retina_plugin.data.text import parse_flag, parse_number, tidy_name
from retina_plugin.errors import UserError

DESCRIPTION = 'CSV files of path,x1,y1,x2,y2,class'
SUFFIXES = ('.csv', '.tsv')

_MAP_WORDS = {'class', 'classes', 'classmap', 'labels', 'labelmap', 'map', 'mapping', 'categories'}
_TALLY_WORDS = {'count', 'counts', 'stats', 'frequency', 'distribution', 'summary', 'weights'}
_GROUPED = re.compile(r'-?[1-9]\d{0,2}\.\d{3}')


def find(source: Source) -> list[Path]:
    files = source.files(*SUFFIXES)
    return with_namesakes(list(filter(_holds_boxes, files)), files)


def read(source: Source, files: list[Path]) -> dict[str, Draft]:
    drafts: dict[str, Draft] = {}
    for split, file in source.one_file_a_split(files).items():
        drafts |= _File(source, file, split, whole_data_set=len(files) == 1).read()
    return drafts


class _File:
    """Reads one file, which is one split unless it stands alone and has a split column."""

    def __init__(self, source: Source, file: Path, split: str, whole_data_set: bool) -> None:
        self.source, self.file, self.split = source, file, split
        rows = table.read_rows(file, columns=6)
        head = list(islice(rows, 20 * table.HEAD))
        self.columns = _columns(file, [row for _, row in head])
        self.rows = (row for _, row in chain(head, rows))
        self.semicolons = head[0][0] == ';'
        self.by_column = whole_data_set and 'split' in self.columns.at
        self.map_file, self.classes = _class_map(file, source.path)
        self.drafts: dict[str, Draft] = {}
        self.finders: dict[str, ImageFinder] = {}
        self.paths: dict[tuple[str, str], str] = {}  # By split and name as written.
        self.images: dict[tuple[str, str], int] = {}  # Rows by split and path.
        self.decimal_comma = False
        self.grouped = ''  # Where a number such as 1.234 was first seen.

    def read(self) -> dict[str, Draft]:
        header_line, header = self.columns.header or (0, None)
        for line, cells in progress(f'Reading {self.file.name}', self.rows):
            where = f'{self.file}, line {line}'
            if line < header_line or self._is_remark(cells):
                self.source.findings.add('skipped_row', None, f'{where}: {" ".join(cells)[:80]}')
            elif cells != header:  # Files that were joined end to end repeat it.
                self._add(line, cells, where)
        if self.decimal_comma and self.grouped:
            raise UserError(
                f'{self.grouped} may have a decimal point or a thousands separator, as other '
                'numbers have decimal commas. Save the file with no thousands separators.'
            )
        return self.drafts or {self.split: Draft('line')}

    def _is_remark(self, cells: list[str]) -> bool:
        """A title, a comment or a total. `path,,,,,` looks the same, but names an image."""
        filled = [cell for cell in cells if cell]
        if any(map(is_image, filled)):
            return False
        if filled[0].startswith('#') or filled[0].lower() in ('sep=', 'total'):
            return True
        return len(filled) < 4 and not any(map(self._finder(self.split).search, filled))

    def _add(self, line: int, cells: list[str], where: str) -> None:
        if any(cells[self.columns.width :]):
            raise UserError(
                f'{where} has more than {self.columns.width} columns. Quote any cell that holds '
                'the separator, or name every column in a header.'
            )
        cells = cells + [''] * (self.columns.width - len(cells))
        fields = {name: cells[column] for name, column in self.columns.at.items()}
        if not fields['path']:
            raise UserError(f'{where} names no image. Give one on every row.')
        box = [fields[name] for name in self.columns.box]
        if (any(box) or fields['class']) and not (all(box) and fields['class']):
            raise UserError(
                f'{where} needs four coordinates and a class, or none of them for an image with '
                'no objects.'
            )
        xyxy = self._corners(box, where) if any(box) else ()
        split = self._split_of(fields, where)
        row = self._image(split, fields, xyxy, where)
        if xyxy:
            crowd, difficult = (
                parse_flag(fields.get(name, ''), f'{where}, {name}')
                for name in ('crowd', 'difficult')
            )
            kind = Kind.CROWD if crowd else Kind.DIFFICULT if difficult else Kind.OBJECT
            score = self._number(fields.get('score') or '1', where)
            draft = self.drafts[split]
            draft.add_box(row, self._label(draft, fields['class'], where), xyxy, line, score, kind)

    def _corners(self, box: list[str], where: str) -> tuple[float, ...]:
        x, y, right, bottom = (self._number(cell, where) for cell in box)
        if 'cx' in self.columns.box:
            x, y = x - right / 2, y - bottom / 2
        return (x, y, x + right, y + bottom) if 'w' in self.columns.box else (x, y, right, bottom)

    def _number(self, text: str, where: str) -> float:
        if self.semicolons:
            self.decimal_comma |= ',' in text
            if not self.grouped and _GROUPED.fullmatch(text):
                self.grouped = f'{where}: {text!r}'
        return parse_number(text, where, decimal_comma=self.semicolons)

    def _split_of(self, fields: dict[str, str], where: str) -> str:
        split = split_named(fields['split']) if self.by_column else self.split
        if not split:
            raise UserError(f'{where}: the split {fields["split"]!r} is not train, val or test.')
        return split

    def _image(self, split: str, fields: dict[str, str], xyxy: tuple, where: str) -> int:
        if split not in self.drafts:
            draft = self.drafts[split] = Draft('line')
            draft.declares_classes = bool(self.classes)
            for name in self.classes.values():
                draft.label(name)
        if (split, fields['path']) not in self.paths:
            self.paths[split, fields['path']] = self._finder(split).find(fields['path'])
        path = self.paths[split, fields['path']]
        if (split, path) not in self.images:
            names = ('image_width', 'image_height')
            width, height = (self._number(fields.get(name) or '0', where) for name in names)
            if xyxy and abs(width - xyxy[2] + xyxy[0]) + abs(height - xyxy[3] + xyxy[1]) < 1:
                width = height = 0  # Here `width` and `height` are the box's.
            self.images[split, path] = self.drafts[split].add_image(
                path, str(self.file), width, height
            )
        return self.images[split, path]

    def _finder(self, split: str) -> ImageFinder:
        if split not in self.finders:
            self.finders[split] = ImageFinder(self.source, self.file, split)
        return self.finders[split]

    def _label(self, draft: Draft, text: str, where: str) -> int:
        name = tidy_name(text)
        if name in draft.classes or not self.classes:
            return draft.label(name)
        if (id := _id(name)) is not None and id in self.classes:
            return draft.label(self.classes[id])
        [label] = match_names([name], list(self.classes.values()))
        if label < 0:
            raise UserError(f'{where}: the class {name!r} is not in the class map {self.map_file}.')
        return int(label)


def _columns(file: Path, rows: list[table.Row]) -> table.Columns:
    columns = table.find_columns(rows)
    if not columns:
        first = f'line {rows[0][0]} is {str(rows[0][1])[:200]}' if rows else 'it is empty'
        raise UserError(
            f'{file} has no rows of path,x1,y1,x2,y2,class, and no header with those names or '
            f'with filename,xmin,ymin,xmax,ymax,label: {first}.'
        )
    if repeated := table.repeated_heading(columns):
        raise UserError(f'{file} has two columns headed {repeated!r}. Rename or remove one.')
    return columns


def _holds_boxes(file: Path) -> bool:
    lines = first_bytes(file).decode('utf-8-sig', 'replace').splitlines()
    try:
        rows = list(table.split_rows(lines, table.separator(lines[: table.HEAD], 6), file))
    except UserError:
        return any(map(is_image, re.split('[,;"]', ','.join(lines))))  # So that it gets its error.
    columns = table.find_columns(rows)
    return bool(columns and (columns.header or any(is_image(c) for _, r in rows for c in r)))


def _class_map(annotations: Path, root: Path) -> tuple[Path | None, dict[int, str]]:
    """A file of `name,id` rows beside the annotations or at the top, and its names by id."""
    folders = dict.fromkeys([annotations.parent, *([root] if root.is_dir() else [])])
    for file in (file for folder in folders for file in sorted(folder.iterdir())):
        said = set(words(file.stem))
        named = file.suffix.lower() in SUFFIXES and said & _MAP_WORDS and not said & _TALLY_WORDS
        other = named and file != annotations and file.is_file() and not _holds_boxes(file)
        if other and (names := _read_class_map(file)):
            return file, names
    return None, {}


def _read_class_map(file: Path) -> dict[int, str]:
    """Empty if the file is something else, with no column of whole numbers."""
    rows = [(line, [c for c in cells if c]) for _, (line, cells) in table.read_rows(file, 2)]
    if any(len(cells) > 2 or is_image(cells[0]) for _, cells in rows):
        return {}
    pairs = [(line, cells) for line, cells in rows if len(cells) == 2 and cells[0] != 'Total']
    if pairs and all(_id(cell) is None for cell in pairs[0][1]):
        del pairs[0]  # A header.
    column = next((at for at in (1, 0) if any(_id(row[at]) is not None for _, row in pairs)), None)
    if column is None:
        return {}
    names: dict[int, str] = {}
    for line, cells in pairs:
        name, id = tidy_name(cells[1 - column]), _id(cells[column])
        if id is None or id in names or name in names.values():
            raise UserError(f'{file}, line {line}: expected name,id with a new name and a new id.')
        names[id] = name
    return dict(sorted(names.items()))


def _id(text: str) -> int | None:
    try:
        number = parse_number(text, '')
    except UserError:
        return None
    return int(number) if number.is_integer() else None
