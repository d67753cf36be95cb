"""How to read a data set, beyond where it is."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from retina_plugin.options import NAME, PATH, Kind, Record, one_of, option, several, switch

# Each is a module in readers/. The first with an extension is what such a file is taken for.
FORMATS = (
    *('coco', 'voc', 'csv', 'yolo', 'geojson'),
    *('cvat', 'label-studio', 'labelme', 'shapefile', 'geopackage'),
)


def _entries(value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        return tuple(f'{old}={new}' for old, new in value.items())
    return (value,) if isinstance(value, str) else tuple(map(str, value))


_CLASSES = Kind('a class, or several', _entries, dict(action='append', metavar='CLASS'))


@dataclass(frozen=True)
class DataOptions(Record):
    """How to read the data.

    Each field is also a keyword of `load_data` and of `RetinaDataset`.
    """

    format: str | None = option(
        "The data's format, where its path leaves that open.", one_of(FORMATS)
    )
    images: str | None = option(
        'The folder that holds the images, where they are not near the annotations.', PATH
    )
    val_data: str | None = option('Another data set to validate on.', PATH)
    corrections: tuple[str, ...] | None = option(
        "Labels that replace the data's own for the images that they hold. New images are trained "
        'on. Of several, the last wins.',
        several(PATH, repeated=True),
    )
    class_file: str | None = option(
        "The file that names the classes of CSV or YOLO data, or 'none' to read no such file.", PATH
    )
    class_field: str | None = option('The CSV column or map property with the class.', NAME)
    fully_labelled: bool = switch(
        'Of several data sets, one with no box of a class has no object of that class.'
    )
    rename: tuple[str, ...] = option(
        'Rename classes, each as OLD=NEW or by a dict. Those that end with one name are merged.',
        _CLASSES,
        (),
        metavar='OLD=NEW',
    )
    leave_out: tuple[str, ...] = option('A class whose boxes are not read.', _CLASSES, ())
