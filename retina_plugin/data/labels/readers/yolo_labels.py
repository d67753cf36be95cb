"""The lines of YOLO's label files."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from retina_plugin.data.labels.drafts import Box, Draft, around_centre, around_points
from retina_plugin.data.labels.layout import Source
from retina_plugin.data.labels.readers.yolo_pairs import DOTA, Pairs
from retina_plugin.data.labels.records import Kind
from retina_plugin.data.labels.text import parse_number, read_lines, tidy_name
from retina_plugin.errors import UserError
from retina_plugin.progress import progress

_UNTRACKED = -1  # The id that trackers give to a box that they don't follow.


class _Line(NamedTuple):
    """One object. `numbers` follow its class id, and `last_cell` is the last of them as written."""

    image: int
    file: Path
    number: int
    name: str
    numbers: list[float]
    last_cell: str

    @property
    def where(self) -> str:
        return f'{self.file}, line {self.number}'


def read_split(
    source: Source, split: str, pairs: Pairs, names: dict[int, str], keypoints: bool
) -> Draft:
    """The boxes of one split. With `keypoints`, whatever follows a line's box is not read."""
    in_pixels = {DOTA in file.parts for _, file in pairs if file}
    if len(in_pixels) > 1:
        raise UserError(f'{source.path}: {split} has labels both in {DOTA} and in YOLO form.')
    draft = Draft(source, split, 'line', names.values())
    draft.relative = True not in in_pixels
    uses = Counter(names.values())
    merged = [f'{name!r}, id {id}' for id, name in names.items() if uses[name] > 1]
    source.findings.add_many('merged_class', split, len(merged), merged)

    lines = []
    for image, file in progress(f'Reading {split} labels', pairs):
        row = draft.add_image(str(image), str(file or image))
        if not file:
            continue
        for number, text in read_lines(file):
            if text.startswith(('#', 'imagesource:', 'gsd:')):
                continue
            if draft.relative:
                lines.append(_parse(row, file, number, text.split(), names, keypoints))
            else:
                _add_oriented(draft, row, text.split(), number, f'{file}, line {number}')

    for line in _ending_in_track_ids(lines):
        draft.note('track_id', line.where)
        line.numbers.pop()
    for line in lines:
        if len(line.numbers) > 5:
            draft.note('polygon', line.where)
        xyxy, score = _box(line)
        draft.add_box(line.image, draft.label(line.name), xyxy, line.number, score)
    return draft


def _parse(
    image: int, file: Path, number: int, cells: list[str], names: dict[int, str], keypoints: bool
) -> _Line:
    where = f'{file}, line {number}'
    id, *numbers = (parse_number(cell, where, decimal_comma=True) for cell in cells)
    if id not in names:
        ids = f'{min(names, default=0)} to {max(names, default=0)}'
        raise UserError(f'{where}: there is no class {id:g}. `names` has the ids {ids}.')
    numbers = numbers[:4] if keypoints else numbers
    return _Line(image, file, number, names[int(id)], numbers, cells[-1])


def _ending_in_track_ids(lines: list[_Line]) -> list[_Line]:
    """The lines whose last number is a track id, and not a score or part of a polygon.

    Ids are whole numbers, and two objects of one class in one image never share one.

    Raises:
        UserError: The last numbers are 0 and 1, and are not ids.
    """
    longest = max((len(line.numbers) for line in lines), default=0)
    # One number follows a box or a polygon. Where there are no polygons, a score and an id may.
    with_more = [
        line
        for line in lines
        if len(line.numbers) > 4 and (len(line.numbers) % 2 or longest == len(line.numbers) == 6)
    ]
    values = {line.numbers[-1] for line in with_more}
    if not all(value.is_integer() for value in values):
        return []
    written_as_fractions = any(not line.last_cell.isdecimal() for line in with_more)
    if values <= {0, 1} and written_as_fractions:
        return []
    tracks = Counter((line.image, line.name, line.numbers[-1]) for line in with_more)
    if all(count == 1 or id == _UNTRACKED for (_, _, id), count in tracks.items()):
        return with_more
    if 0 in values and values <= {0, 1}:
        raise UserError(
            f'{with_more[0].where}: the last column has only 0 and 1, which may be scores or '
            'flags. Remove it, or write scores with a decimal point.'
        )
    return []


def _box(line: _Line) -> tuple[Box, float]:
    """Corners in 0..1 and a score, from `cx cy w h`, `cx cy w h score` or a polygon."""
    numbers = line.numbers
    is_polygon = len(numbers) > 5
    if len(numbers) < 4 or (is_polygon and len(numbers) % 2):
        raise UserError(
            f'{line.where}: expected a class id, then x centre, y centre, width and height.'
        )
    coordinates = numbers if is_polygon else numbers[:4]
    if any(2 <= value < float('inf') for value in coordinates):
        raise UserError(
            f'{line.where} has coordinates in pixels, but YOLO labels are normalised to 0..1. '
            "Divide them by the image's width and height."
        )
    if is_polygon:
        return around_points(numbers), 1
    score = numbers[4] if len(numbers) == 5 else 1
    return around_centre(*coordinates), score


def _add_oriented(draft: Draft, row: int, cells: list[str], line: int, where: str) -> None:
    """Four corners in pixels, the class's name, and whether it is difficult."""
    draft.note('rotated_box', where)
    kind = Kind.OBJECT
    if len(cells) > 9 and cells[-1].isdecimal():
        kind = Kind.OBJECT if cells.pop() == '0' else Kind.DIFFICULT
    name = tidy_name(' '.join(cells[8:]))
    # Such exports write a hyphen for a space.
    label = draft.classes.get(name, draft.classes.get(name.replace('-', ' ')))
    if label is None:
        raise UserError(f'{where}: expected eight coordinates, then a class that is in `names`.')
    xyxy = around_points([parse_number(cell, where, decimal_comma=True) for cell in cells[:8]])
    draft.add_box(row, label, xyxy, line, kind=kind)
