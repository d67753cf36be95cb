"""What a labelling tool draws on an image, and the boxes that stand for it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from retina_plugin.data.labels.drafts import Box, Draft, around_centre, around_points
from retina_plugin.data.labels.records import Kind
from retina_plugin.data.labels.text import tidy_name
from retina_plugin.errors import UserError

ONE_CLASS = 'object'  # The class of data that names none.


class Shape(NamedTuple):
    """One drawn shape.

    Attributes:
        place: Where a person finds it in its file.
        box: The upright box around it. Points and lines have none.
        note: The finding for a shape that was not drawn as that box.
        group: Polygons of one class that share it are parts of one object.
    """

    place: object
    name: object
    box: Box | None
    note: str = ''
    group: object = None
    kind: int = Kind.OBJECT


def add_shapes(draft: Draft, row: int, file: object, shapes: Iterable[Shape]) -> None:
    """Give the image in `row` a box for each object. Raises UserError if one has no class."""
    objects: dict[object, tuple[int, Box, Shape]] = {}
    for position, shape in enumerate(shapes):
        where = f'{file}, {draft.place_name} {shape.place}'
        if (box := shape.box) is None:
            draft.drop('boxless_object', where)
            continue
        if shape.name is None or isinstance(shape.name, list | dict) or not tidy_name(shape.name):
            raise UserError(f'{where} has no class. Give it one, or delete it.')
        if shape.note:
            draft.note(shape.note, where)
        label = draft.label(tidy_name(shape.name))
        is_part = shape.note == 'polygon' and shape.group is not None
        key = (label, str(shape.group)) if is_part else position
        if key in objects:
            box = around_points([*objects[key][1], *box])
        objects[key] = label, box, shape
    for label, box, shape in objects.values():
        draft.add_box(row, label, box, shape.place, kind=shape.kind)


def around_ellipse(x: float, y: float, across: float, down: float, degrees: float = 0) -> Box:
    """Around an ellipse with that centre and those radii, turned about its centre."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    reach = math.hypot(across * cos, down * sin), math.hypot(across * sin, down * cos)
    return around_centre(x, y, 2 * reach[0], 2 * reach[1])
