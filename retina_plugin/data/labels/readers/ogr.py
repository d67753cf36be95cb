"""Layers in the binary formats of GIS programs, which GDAL reads through pyogrio."""

import math
from pathlib import Path
from typing import Any

from retina_plugin.data.labels.layout import first_bytes
from retina_plugin.data.labels.readers.layer import Features
from retina_plugin.errors import UserError
from retina_plugin.optional import require

_NO_AREA = ('Point', 'LineString')


def read_features(file: Path, what: str, start: bytes) -> Features:
    """The one layer of polygons in a file.

    Args:
        what: The format's name.
        start: How its files start. GDAL goes by content, and other formats can name any address.

    Raises:
        UserError: It can't be read, or it has no such layer or several.
    """
    require('pyogrio', f'A {what}')
    import pyogrio.raw
    import shapely

    if not first_bytes(file).startswith(start):
        raise UserError(f'{file} is not a {what}.')
    if '!' in str(file):  # pyogrio would open what follows it.
        raise UserError(f"The path of a {what} can't hold an exclamation mark. Rename {file}.")
    try:
        listed = pyogrio.list_layers(file)
        layers = [name for name, kind in listed if kind and not any(n in kind for n in _NO_AREA)]
        if len(layers) == 1:
            meta, _, shapes, columns = pyogrio.raw.read(file, layers[0], force_2d=True)
            geometries = [one and one.__geo_interface__ for one in shapely.from_wkb(shapes)]
    except (RuntimeError, ValueError, shapely.errors.ShapelyError) as error:
        raise UserError(f'Could not read the {what} {file}: {error}') from error
    if len(layers) != 1:
        found = ', '.join(f'{name} ({kind or "a table"})' for name, kind in listed) or 'none'
        raise UserError(
            f'{file} needs one layer of polygons, and its layers are: {found}. Save the polygons '
            'around your objects in a file of their own.'
        )
    table = {name: list(map(_value, one.tolist())) for name, one in zip(meta['fields'], columns)}
    properties = [{name: table[name][at] for name in table} for at in range(len(geometries))]
    # GeoPackage has no way to leave the coordinate system out, and names an undefined one.
    crs = None if 'Undefined' in str(meta['crs']) else meta['crs']
    return Features(geometries, properties, crs)


def _value(cell: Any) -> Any:
    return None if isinstance(cell, float) and math.isnan(cell) else cell
