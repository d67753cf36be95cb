"""GeoPackage: a layer of polygons, in the format that QGIS saves by default."""

from pathlib import Path

from retina_plugin.data.labels.drafts import Draft
from retina_plugin.data.labels.layout import Source
from retina_plugin.data.labels.readers.layer import Features, read_layers
from retina_plugin.data.labels.readers.ogr import read_features

DESCRIPTION = 'GeoPackages'
SUFFIXES = ('.gpkg',)
FLAGS = ('class_field',)


def originals(source: Source) -> list[Path]:
    return source.files(*SUFFIXES)


def read(source: Source, files: list[Path]) -> dict[str, Draft]:
    def features(file: Path) -> Features:
        source.handled.update((f'{file}-wal', f'{file}-shm'))  # Edits, while QGIS has it open.
        return read_features(file, 'GeoPackage', b'SQLite format 3\0')

    return read_layers(source, files, features)
