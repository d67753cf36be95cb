"""Shapefiles: polygons on a map, with their properties and coordinate system in files beside."""

from pathlib import Path

from retina_plugin.data.labels.drafts import Draft
from retina_plugin.data.labels.layout import Source, first_bytes
from retina_plugin.data.labels.readers.layer import Features, read_layers
from retina_plugin.data.labels.readers.ogr import read_features
from retina_plugin.errors import UserError

DESCRIPTION = 'Shapefiles'
SUFFIXES = ('.shp',)
FLAGS = ('class_field',)

_NEEDED = ('.dbf', '.shx')
_PARTS = (*_NEEDED, '.prj', '.cpg', '.qix', '.qmd', '.qpj', '.sbn', '.sbx')


def originals(source: Source) -> list[Path]:
    return source.files(*SUFFIXES)


def read(source: Source, files: list[Path]) -> dict[str, Draft]:
    def features(file: Path) -> Features:
        parts = (file.with_suffix(one) for part in _PARTS for one in (part, part.upper()))
        present = {one.suffix.lower(): str(one) for one in parts if one.is_file()}
        source.handled.update(present.values())
        if missing := [part for part in _NEEDED if part not in present]:
            raise UserError(
                f'{file} has no {" or ".join(missing)} file beside it. Copy every file of the '
                'Shapefile: .shp, .shx, .dbf and .prj.'
            )
        found = read_features(file, 'Shapefile', (9994).to_bytes(4, 'big'))
        # GDAL gives no shape for what is cut off. The header has the length, in pairs of bytes.
        if file.stat().st_size < 2 * int.from_bytes(first_bytes(file)[24:28], 'big'):
            raise UserError(f'{file} is cut short. Copy it again.')
        return found

    return read_layers(source, files, features)
