"""GeoJSON: polygons on a map, or in an image's pixels as QuPath saves them."""

import re
from pathlib import Path
from typing import Any

from retina_plugin.data.labels.drafts import Draft
from retina_plugin.data.labels.layout import Source, first_bytes, with_namesakes
from retina_plugin.data.labels.readers.layer import PIXELS, Features, read_layers
from retina_plugin.data.labels.text import read_json
from retina_plugin.errors import UserError
from retina_plugin.runtime.images.georeference import LON_LAT

DESCRIPTION = 'GeoJSON files beside their images'
SUFFIXES = ('.geojson',)
FLAGS = ('class_field',)

# EPSG:32617, urn:ogc:def:crs:EPSG::32617 and http://www.opengis.net/def/crs/EPSG/0/32617.
_CODE = re.compile(
    r'(?:^|[:/])(EPSG|ESRI|IGNF|OGC)[:/](?:[\d.]*[:/])?(?!def\b)(\w+)', re.IGNORECASE
)
_QUPATH_TYPES = ('annotation', 'detection', 'cell', 'tile')
_QUPATH_KEYS = ('objectType', 'object_type', 'isLocked', 'color', 'measurements', 'classification')


def last_resort(source: Source) -> list[Path]:
    """A layer beside data of another format is likelier to be a map of it."""
    files = source.files(*SUFFIXES, '.json')
    key = re.compile(rb'"type"\s*:\s*"Feature(Collection)?"')
    known = [file for file in files if file.suffix == '.geojson' or key.search(first_bytes(file))]
    return with_namesakes(known, files)


def read(source: Source, files: list[Path]) -> dict[str, Draft]:
    return read_layers(source, files, _features)


def _features(file: Path) -> Features:
    content = read_json(file)
    if not isinstance(content, dict):
        content = {'features': content}  # QuPath can save a bare list.
    features = content.get('features', [content] * ('geometry' in content) or None)
    if not isinstance(features, list) or not all(isinstance(one, dict) for one in features):
        raise UserError(f'{file} is not a GeoJSON layer: it has no list of "features".')
    given = (one.get('properties') for one in features)
    properties = [one if isinstance(one, dict) else {} for one in given]
    crs = _crs(file, content['crs']) if content.get('crs') else None
    if not crs and any(map(_is_qupaths, properties)):
        crs, properties = PIXELS, list(map(_with_plain_class, properties))
        for feature, own in zip(features, properties):
            own.update(_later_plane(feature))
    images = content['images'] if isinstance(content.get('images'), dict) else {}
    return Features([one.get('geometry') for one in features], properties, crs, LON_LAT, images)


def _is_qupaths(properties: dict) -> bool:
    kind = properties.get('objectType') or properties.get('object_type')
    return kind in _QUPATH_TYPES or 'isLocked' in properties or bool(_class_in(properties))


def _class_in(properties: dict) -> Any:
    """QuPath gives a derived class, such as "Tumor: Positive", in parts."""
    match properties.get('classification'):
        case {'names': [*parts]}:
            return ': '.join(map(str, parts))
        case {'name': name}:
            return name
    return None


def _with_plain_class(properties: dict) -> dict:
    rest = {key: value for key, value in properties.items() if key not in _QUPATH_KEYS}
    return {**rest, 'class': name} if (name := _class_in(properties)) else rest


def _later_plane(feature: dict) -> dict:
    """As a property, the slice or time point of a stack that QuPath's shape is on, unless 0."""
    match feature.get('geometry'):
        case {'plane': {**plane}} if plane.get('z') or plane.get('t'):
            return {'plane': plane}
    return {}


def _crs(file: Path, member: Any) -> str:
    """The `crs` member, as an authority and a code. GDAL would fetch an address."""
    given = member.get('properties') if isinstance(member, dict) else {'name': member}
    given = given if isinstance(given, dict) else {}
    name = str(given.get('name') or given.get('urn') or given.get('href') or '')
    code = _CODE.search(name or f'{member.get("type")}:{given.get("code")}')
    if re.match(r'(PROJ|GEOG)(CS|CRS)\[', name):
        return name
    if not code:
        raise UserError(
            f'{file}: its "crs" is {str(member)[:200]}, which gives no EPSG code. '
            'Export it again in EPSG:4326.'
        )
    return f'{code[1].upper()}:{code[2]}'
