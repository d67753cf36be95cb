"""LabelMe's JSON file for each image, which AnyLabeling and X-AnyLabeling write too."""

import math
from functools import partial
from pathlib import Path

from retina_plugin.data.labels.drafts import Box, Draft, around_points
from retina_plugin.data.labels.layout import Source
from retina_plugin.data.labels.readers.per_image import Format, by_folder_name, read_each
from retina_plugin.data.labels.readers.shapes import Shape, add_shapes, around_ellipse
from retina_plugin.data.labels.readers.signs import showing
from retina_plugin.data.labels.records import Kind
from retina_plugin.data.labels.text import json_number, read_json
from retina_plugin.errors import UserError

DESCRIPTION = 'LabelMe JSON files'
SUFFIXES = ('.json',)

_ROTATED = ('oriented_rectangle', 'rotation')
_BOXLESS = ('point', 'points', 'line', 'linestrip', 'cuboid')
# Each shape_type, with its finding.
_NOTES = dict.fromkeys(('rectangle', *_BOXLESS), '') | dict.fromkeys(_ROTATED, 'rotated_box')
_NOTES |= dict.fromkeys(('polygon', 'quadrilateral', 'circle', 'mask'), 'polygon')


def originals(source: Source) -> list[Path]:
    """Every JSON file in a folder where at least one is LabelMe's."""
    found = showing(source, SUFFIXES, rb'"(shape_type|imagePath|imageData)"\s*:')
    folders = {file.parent for file in found}
    return found and [file for file in source.files(*SUFFIXES) if file.parent in folders]


def read(source: Source, files: list[Path]) -> dict[str, Draft]:
    unread: set[str] = set()
    format = Format('a LabelMe file', 'shape', _parse, _image_path, partial(_add, unread))
    drafts = read_each(source, files, by_folder_name(source, files), format)
    source.note_unread_fields(f'Flags of the shapes in {source.path}', unread)
    return drafts


def _parse(file: Path) -> dict | None:
    match content := read_json(file):
        case {'shapes': list()}:
            return content
    return None


def _image_path(content: dict) -> str:
    return str(content.get('imagePath') or '')


def _add(unread: set[str], draft: Draft, file: Path, content: dict, image: str) -> None:
    try:
        width, height = (json_number(content.get(k) or 0) for k in ('imageWidth', 'imageHeight'))
    except (TypeError, ValueError, OverflowError):
        raise UserError(f'{file}: imageWidth and imageHeight must be numbers.') from None
    shapes = []
    for number, drawn in enumerate(content['shapes'], 1):
        try:
            form = (drawn.get('shape_type') or 'polygon').strip().lower()
            box = _box(form, [(json_number(x), json_number(y)) for x, y in drawn['points']])
            flags = {name for name, is_set in (drawn.get('flags') or {}).items() if is_set}
            note = _NOTES[form]
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
            raise UserError(
                f'{file}, shape {number}: expected "points" with the x and y of each, and one of '
                f'LabelMe\'s values for "shape_type", but found {str(drawn)[:200]}.'
            ) from None
        unread.update(flags - {'difficult'})
        kind = Kind.DIFFICULT if drawn.get('difficult') or 'difficult' in flags else Kind.OBJECT
        shapes.append(Shape(number, drawn.get('label'), box, note, drawn.get('group_id'), kind))
    add_shapes(draft, draft.add_image(image, str(file), width, height), file, shapes)


def _box(form: str, points: list[tuple[float, float]]) -> Box | None:
    """A rectangle has its corners in the order that they were drawn."""
    if form == 'circle':
        centre, rim = points
        return around_ellipse(*centre, math.dist(centre, rim), math.dist(centre, rim))
    if form in _BOXLESS:
        return None
    x1, y1, x2, y2 = around_points([number for point in points for number in point])
    last = form == 'mask'  # Its corners are its first and last pixels.
    return x1, y1, x2 + last, y2 + last
