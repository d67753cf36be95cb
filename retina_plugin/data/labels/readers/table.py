"""The rows and columns of a CSV file, however a spreadsheet has dressed them."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from retina_plugin import limits
from retina_plugin.data.labels.layout import is_image
from retina_plugin.data.labels.text import open_text
from retina_plugin.errors import UserError
from retina_plugin.spreadsheets import unguarded

Row = tuple[int, list[str]]  # A line number, and its cells with no space around them.

HEAD = 50  # Lines in which the separator and the header are looked for.

# Headings are compared in lower case, without punctuation. The first that is present wins.
_HEADINGS = {
    'path': 'imagepath imgpath filepath path filename imagename imgname imagefile image img file '
    'fname frame imageid',
    'class': 'classname labelname categoryname class label category name classid labelid '
    'categoryid cls labels classes',
    'x1': 'xmin x1 minx left xtl bboxx1 bboxx bboxleft x',
    'y1': 'ymin y1 miny top ytl bboxy1 bboxy bboxtop y',
    'x2': 'xmax x2 maxx right xbr bboxx2',
    'y2': 'ymax y2 maxy bottom ybr bboxy2',
    'cx': 'xcenter xcentre centerx centrex cx xc',
    'cy': 'ycenter ycentre centery centrey cy yc',
    'w': 'bboxwidth boxwidth bboxw w width',
    'h': 'bboxheight boxheight bboxh h height',
    'image_width': 'imagewidth imgwidth width',
    'image_height': 'imageheight imgheight height',
    'score': 'score confidence conf scores confidences',
    'crowd': 'iscrowd',
    'difficult': 'difficult',
    'split': 'split subset set',
}
FOUR_CORNERS = ('x1', 'y1', 'x2', 'y2', 'x3', 'y3', 'x4', 'y4')
_BOX_FORMS = (
    FOUR_CORNERS,
    ('x1', 'y1', 'x2', 'y2'),
    ('cx', 'cy', 'w', 'h'),
    ('x1', 'y1', 'w', 'h'),
)
_HEADERLESS = ('path', 'x1', 'y1', 'x2', 'y2', 'class')


@dataclass(frozen=True)
class Columns:
    """Where each field is.

    Attributes:
        at: Column by field.
        box: The fields that give a box.
        width: How many columns a row may fill.
        header: The header's row, if there is one.
    """

    at: dict[str, int]
    box: tuple[str, ...]
    width: int
    header: Row | None


def separator(lines: list[str], columns: int) -> str:
    """The separator that gives the most lines at least `columns` cells."""

    def fits(candidate: str) -> int:
        return sum(line.count(candidate) >= columns - 1 for line in lines)

    return max('\t;|,', key=fits)  # Commas lose a tie, as they may be decimal ones.


def split_rows(lines: Iterable[str], delimiter: str, file: Path) -> Iterator[Row]:
    """The rows that are not empty. Raises UserError at a quote that is never closed."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if reader.line_num > line and any(cell.count(delimiter) > 4 for cell in cells):
                raise csv.Error('a quote that opens here swallows the lines after it')
            cells = [unguarded(cell.strip()) for cell in cells]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f'{file}, line {line}: {error}.') from None


def read_rows(file: Path, columns: int) -> Iterator[tuple[str, Row]]:
    """Each row of a file of at least `columns` columns, after the separator in use."""
    with open_text(file, limits.MAX_DATA_SET_FILE) as text:
        lines = iter(lambda: text.readline(limits.MAX_SMALL_FILE), '')
        head = list(islice(lines, HEAD))
        delimiter = separator(head, columns)
        for row in split_rows(chain(head, lines), delimiter, file):
            yield delimiter, row


def find_columns(rows: list[Row], class_field: str | None = None) -> Columns | None:
    """From a header among `rows`, or else keras-retinanet's order. None if neither fits."""
    for position, (line, cells) in enumerate(rows):
        at = _match_headings(cells, class_field)
        box = next((form for form in _BOX_FORMS if set(form) <= set(at)), None)
        if box and 'path' in at and 'class' in at:
            for size, side in (('image_width', 'w'), ('image_height', 'h')):
                if side in box and at.get(size) == at[side]:
                    del at[size]
            unused = {name for form in _BOX_FORMS for name in form}.difference(box)
            at = {name: column for name, column in at.items() if name not in unused}
            return Columns(at, box, len(cells), (line, cells))
        first = next(column for column, cell in enumerate(cells) if cell)
        corners = cells[first + 1 : first + 5]
        if len(cells) >= first + 6 and all(re.search(r'^\W?\d|^nan$', one) for one in corners):
            # Below headings that we don't know, the columns could be in any order.
            if any(_is_heading(above) for _, above in rows[:position]):
                return None
            at = {name: first + column for column, name in enumerate(_HEADERLESS)}
            return Columns(at, _HEADERLESS[1:5], first + 6, None)
    if rows and all(is_image(cells[0]) and cells[1:] == [''] * 5 for _, cells in rows):  # No boxes.
        at = {name: column for column, name in enumerate(_HEADERLESS)}
        return Columns(at, _HEADERLESS[1:5], 6, None)
    return None


def repeated_heading(columns: Columns) -> str | None:
    """A heading that is used and stands over two columns, if there is one."""
    cells = columns.header[1] if columns.header else []
    plain = [_plain(cell) for cell in cells]
    used = (column for column in columns.at.values() if cells)
    return next((cells[column] for column in used if plain.count(plain[column]) > 1), None)


def missing_columns(cells: list[str], class_field: str | None = None) -> list[str]:
    """What a header lacks, in words."""
    at = _match_headings(cells, class_field)
    needs = (
        ('path' in at, 'the image (filename)'),
        ('class' in at, f'the class ({class_field or "label, or one that --class-field names"})'),
        (
            any(set(form) <= set(at) for form in _BOX_FORMS),
            'each of the four numbers of the box (xmin, ymin, xmax, ymax, or x, y, width, height)',
        ),
    )
    return [text for present, text in needs if not present]


def _is_heading(cells: list[str]) -> bool:
    return sum(bool(cell) and not re.match(r'\W?\d', cell) for cell in cells) >= 5


def _match_headings(cells: list[str], class_field: str | None) -> dict[str, int]:
    present = {_plain(cell): column for column, cell in enumerate(cells)}
    at = {}
    asked = {'class': _plain(class_field)} if class_field else {}
    for field, headings in (_HEADINGS | asked).items():
        heading = next((heading for heading in headings.split() if heading in present), None)
        if heading:
            at[field] = present[heading]
    if 'x0' in present and 'y0' in present and 'x2' not in at and 'x1' in present:
        at.update(x1=present['x0'], y1=present['y0'], x2=at['x1'], y2=present.get('y1', 0))
    for first in (0, 1):
        corners = [f'{axis}{first + corner}' for corner in range(4) for axis in 'xy']
        if present.keys() >= set(corners) and 'xmin' not in present:
            at.update(zip(FOUR_CORNERS, map(present.__getitem__, corners)))
    return at


def _plain(heading: str) -> str:
    return re.sub(r'\((px|pixels)\)|[\W_]', '', heading.lower())
