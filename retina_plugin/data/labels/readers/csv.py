"""CSV: keras-retinanet's `path,x1,y1,x2,y2,class` and class map, or any order under a header."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path

from retina_plugin.data.labels.classes import match_names
from retina_plugin.data.labels.drafts import Draft, around_centre, around_points
from retina_plugin.data.labels.finder import ImageFinder
from retina_plugin.data.labels.layout import (
    Source,
    first_bytes,
    is_image,
    split_named,
    with_namesakes,
    words,
)
from retina_plugin.data.labels.readers import class_file, table
from retina_plugin.data.labels.readers.class_file import WAY_OUT, class_id
from retina_plugin.data.labels.readers.pages import names_a_page, refuse_if_paged
from retina_plugin.data.labels.records import Kind
from retina_plugin.data.labels.text import parse_flag, parse_number, tidy_name
from retina_plugin.errors import UserError
from retina_plugin.progress import progress

DESCRIPTION = 'CSV files of path,x1,y1,x2,y2,class'
SUFFIXES = ('.csv', '.tsv')
FLAGS = ('class_file', 'class_field')

_MAP_WORDS = {'class', 'classes', 'classmap', 'labels', 'labelmap', 'map', 'mapping', 'categories'}
_TALLY_WORDS = {'count', 'counts', 'stats', 'frequency', 'distribution', 'summary', 'weights'}
_GROUPED = re.compile(r'-?[1-9]\d{0,2}\.\d{3}')


def find(source: Source) -> list[Path]:
    files = source.files(*SUFFIXES)
    return with_namesakes([file for file in files if _holds_boxes(source, file)], files)


def read(source: Source, files: list[Path]) -> dict[str, Draft]:
    chosen = source.one_file_a_split(files).items()
    tables = [_File(source, file, split, whole_data_set=len(files) == 1) for split, file in chosen]
    labels = {label for one in tables for label in one.labels}
    return {split: draft for one in tables for split, draft in one.read(labels).items()}


class _File:
    """Reads one file, which is one split unless it stands alone and has a split column."""

    def __init__(self, source: Source, file: Path, split: str, whole_data_set: bool) -> None:
        self.source, self.file, self.split = source, file, split
        head = list(islice(table.read_rows(file, columns=6), 20 * table.HEAD))
        self.columns = _columns(file, [row for _, row in head], source.options.class_field)
        self.semicolons = head[0][0] == ';'
        if not whole_data_set:
            self.columns.at.pop('split', None)
        self.drafts: dict[str, Draft] = {}
        self.images: dict[tuple[str, str], int] = {}  # Rows by split and path.
        self.decimal_comma = False
        headings = enumerate(self.columns.header[1] if self.columns.header else ())
        self.page_columns = [at for at, name in headings if names_a_page(name)]
        self.later_pages: dict[str, str] = {}  # Where each image first has a page other than 0.
        self.grouped = ''  # Where a number such as 1.234 was first seen.
        # A first pass, as the folder of images and the meaning of labels depend on all of them.
        self.labels: set[str] = set()
        names: dict[str, dict[str, None]] = defaultdict(dict)
        for _, _, fields in self._rows():
            if fields['path'] and (fields['class'] or is_image(fields['path'])):
                names[split_named(fields.get('split', '')) or split][fields['path']] = None
                self.labels.add(fields['class'])
        self._finder = cache(lambda split: ImageFinder(source, file, split, list(names[split])))
        self._path = cache(lambda split, name: self._finder(split).find(name))

    def _rows(self) -> Iterator[tuple[int, list[str], dict[str, str]]]:
        """Each line but the header, with its cells, and its fields if it is below the header."""
        first, header = self.columns.header or (0, None)
        blank, at = [''] * self.columns.width, self.columns.at.items()
        for _, (line, cells) in table.read_rows(self.file, columns=6):
            if cells != header:  # Files that were joined end to end repeat it.
                padded = cells + blank if line > first else blank
                yield line, cells, {name: padded[column] for name, column in at}

    def read(self, labels: set[str]) -> dict[str, Draft]:
        """`labels` are those of every split."""
        self.classes = _Classes(self.source, self.file, labels)
        first, header = self.columns.header or (0, [])
        for line, cells, fields in progress(f'Reading {self.file.name}', self._rows()):
            where = f'{self.file}, line {line}'
            if line < first or self._is_remark(cells, fields):
                self.source.findings.add('skipped_row', None, f'{where}: {" ".join(cells)[:80]}')
            else:
                self._add(line, cells, fields, where)
        used = self.columns.at.values()
        unread = [heading for at, heading in enumerate(header) if heading and at not in used]
        pages = [heading for heading in unread if names_a_page(heading)]
        self.source.note_unread(f'Columns of {self.file}', pages)
        self.source.note_unread_fields(f'Columns of {self.file}', set(unread).difference(pages))
        for path, where in self.later_pages.items():
            refuse_if_paged(path, f'{where} labels a frame or page other than 0')
        if self.decimal_comma and self.grouped:
            raise UserError(
                f'{self.grouped} may have a decimal point or a thousands separator, as other '
                'numbers have decimal commas. Save the file with no thousands separators.'
            )
        return self.drafts or {self.split: Draft(self.source, self.split, 'line')}

    def _is_remark(self, cells: list[str], fields: dict[str, str]) -> bool:
        """A title, a comment or a total. A row that names an image is never one."""
        filled, path = [cell for cell in cells if cell], fields['path']
        marked = filled[0].startswith('#') or filled[0].lower() in ('sep=', 'total')
        if (len(filled) >= 4 and not marked) or any(map(is_image, filled)):
            return False
        if marked and path not in ('', filled[0]) and self._has_a_box(fields):
            return False  # It is the class that starts so.
        split = split_named(fields.get('split', '')) or self.split
        return not (path and self._finder(split).search(path))

    def _has_a_box(self, fields: dict[str, str]) -> bool:
        numbers = all(re.match(r'\W?\d', fields[name]) for name in self.columns.box)
        return numbers and not fields['path'].isdecimal()  # A total may count the images.

    def _add(self, line: int, cells: list[str], fields: dict[str, str], where: str) -> None:
        if any(cells[self.columns.width :]):
            raise UserError(
                f'{where} has more than {self.columns.width} columns. Quote any cell that holds '
                'the separator, or name every column in a header.'
            )
        if not fields['path']:
            raise UserError(f'{where} names no image. Give one on every row.')
        box = [fields[name] for name in self.columns.box]
        if (any(box) or fields['class']) and not (all(box) and fields['class']):
            raise UserError(
                f'{where} needs four coordinates and a class, or none of them for an image with '
                'no objects.'
            )
        draft = self._draft(fields, where)
        if any(cells[at].strip('0.') for at in self.page_columns if at < len(cells)):
            self.later_pages.setdefault(self._path(draft.split, fields['path']), where)
        xyxy = self._corners(draft, box, where) if any(box) else ()
        row = self._image(draft, fields, xyxy, where)
        if xyxy:
            crowd, difficult = (
                parse_flag(fields.get(name, ''), f'{where}, {name}')
                for name in ('crowd', 'difficult')
            )
            kind = Kind.CROWD if crowd else Kind.DIFFICULT if difficult else Kind.OBJECT
            score = self._number(fields.get('score') or '1', where)
            label = draft.label(self.classes.name_of(fields['class'], where))
            draft.add_box(row, label, xyxy, line, score, kind)

    def _corners(self, draft: Draft, box: list[str], where: str) -> tuple[float, ...]:
        numbers = [self._number(cell, where) for cell in box]
        if self.columns.box == table.FOUR_CORNERS:
            draft.note('rotated_box', where)
            return around_points(numbers)
        if 'cx' in self.columns.box:
            return around_centre(*numbers)
        x, y, right, bottom = numbers
        return (x, y, x + right, y + bottom) if 'w' in self.columns.box else (x, y, right, bottom)

    def _number(self, text: str, where: str) -> float:
        if self.semicolons:
            self.decimal_comma |= ',' in text
            if not self.grouped and _GROUPED.fullmatch(text):
                self.grouped = f'{where}: {text!r}'
        return parse_number(text, where, decimal_comma=self.semicolons)

    def _draft(self, fields: dict[str, str], where: str) -> Draft:
        split = split_named(fields['split']) if 'split' in fields else self.split
        if not split:
            raise UserError(f'{where}: the split {fields["split"]!r} is not train, val or test.')
        if split not in self.drafts:
            declared = self.classes.names.values() or None
            self.drafts[split] = Draft(self.source, split, 'line', declared)
        return self.drafts[split]

    def _image(self, draft: Draft, fields: dict[str, str], xyxy: tuple, where: str) -> int:
        split, path = draft.split, self._path(draft.split, fields['path'])
        if (split, path) not in self.images:
            names = ('image_width', 'image_height')
            width, height = (self._number(fields.get(name) or '0', where) for name in names)
            if xyxy and abs(width - xyxy[2] + xyxy[0]) + abs(height - xyxy[3] + xyxy[1]) < 1:
                width = height = 0  # Here `width` and `height` are the box's.
            self.images[split, path] = draft.add_image(path, str(self.file), width, height)
        return self.images[split, path]


class _Classes:
    """The class file, if there is one beside the annotations or at the top of the data."""

    def __init__(self, source: Source, annotations: Path, labels: set[str]) -> None:
        self.names: dict[int, str] = {}
        self._matched: dict[str, str] = {}  # The class file's name for each label that has one.
        for self.file in class_file.class_files(source, _class_maps(source, annotations)):
            self.names = class_file.read_classes(self.file, labels)
            if self.names or source.options.class_file:
                break
        else:
            return
        if not self.names:
            raise UserError(f'{self.file} has no rows of name,id.')
        # All labels are ids or none is, or names such as 1, 2 and 5 would mix with ids.
        strange = set(map(tidy_name, labels)).difference(self.names.values())
        self._by_id = any(class_id(label) in self.names for label in strange)
        self._match(sorted(labels))
        if str(self.file) not in source.handled:
            source.handled.add(str(self.file))
            kind = 'named_by_id' if self._by_id and not source.options.class_file else 'class_file'
            names = ', '.join(f'{id} is {name!r}' for id, name in islice(self.names.items(), 3))
            source.findings.add(kind, None, f'{self.file}, where {names}; {WAY_OUT}')

    def _match(self, labels: list[str]) -> None:
        names = list(self.names.values())
        positions = match_names([tidy_name(label) for label in labels], names, alone=True)
        for label, position in zip(labels, positions):
            id = class_id(tidy_name(label)) if self._by_id else None
            if id in self.names:
                self._matched[label] = self.names[id]
            elif id is None and position >= 0:
                self._matched[label] = names[position]

    def name_of(self, label: str, where: str) -> str:
        if not self.names:
            return tidy_name(label)
        if label not in self._matched:
            raise UserError(
                f'{where}: the class {label!r} is not in the class file {self.file}. {WAY_OUT}.'
            )
        return self._matched[label]


def _class_maps(source: Source, annotations: Path) -> Iterator[Path]:
    for folder in dict.fromkeys([annotations.parent, *islice(source.folders, 1)]):
        for file in sorted(folder.glob('[!.]*.[cCtT][sS][vV]')):
            said = set(words(file.stem))
            named = said & _MAP_WORDS and not said & _TALLY_WORDS and file != annotations
            if named and file.is_file() and not _holds_boxes(source, file):
                yield file


def _columns(file: Path, rows: list[table.Row], class_field: str | None) -> table.Columns:
    columns = table.find_columns(rows, class_field)
    if not columns:
        reason = 'it is empty'
        if rows:
            line, cells = min(rows, key=lambda row: len(table.missing_columns(row[1], class_field)))
            needed = ' and for '.join(table.missing_columns(cells, class_field))
            reason = f'line {line} has {", ".join(cells)[:200]}. It needs a column for {needed}'
        raise UserError(
            f'{file} has no rows of path,x1,y1,x2,y2,class, and no header with those names or '
            f'with filename,xmin,ymin,xmax,ymax,label: {reason}.'
        )
    if repeated := table.repeated_heading(columns):
        raise UserError(f'{file} has two columns headed {repeated!r}. Rename or remove one.')
    return columns


def _holds_boxes(source: Source, file: Path) -> bool:
    lines = first_bytes(file).decode('utf-8-sig', 'replace').splitlines()
    try:
        rows = list(table.split_rows(lines, table.separator(lines[: table.HEAD], 6), file))
    except UserError:
        return any(map(is_image, re.split('[,;"]', ','.join(lines))))  # So that it gets its error.
    columns = table.find_columns(rows, source.options.class_field)
    return bool(columns and (columns.header or any(is_image(c) for _, r in rows for c in r)))
