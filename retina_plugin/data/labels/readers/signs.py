"""Telling a format by how its files start, and naming the formats that are not read."""

import re
from collections.abc import Iterable
from pathlib import Path

from retina_plugin.data.labels.layout import Source, first_bytes, grouped
from retina_plugin.errors import UserError

_EXPORT = 'Export it again as COCO, Pascal VOC or YOLO, or convert it to one of those'
_LAYER = 'Save the layer as GeoPackage or GeoJSON'
_N = rb'[ \t]+-?[\d.]+'
_TRIED = 3  # Files of one extension in a folder. The first may be an empty image's.

# What it is, what to do, how its name ends, and what its start holds.
_UNREAD: tuple[tuple[str, str, tuple[str, ...], bytes], ...] = (
    ('CreateML JSON', _EXPORT, ('.json',), rb'"coordinates"\s*:\s*\{\s*"(x|y|width|height)"'),
    ('VGG Image Annotator (VIA) data', _EXPORT, ('.json', '.csv'), rb'_via_|shape_attributes'),
    ('Supervisely JSON', _EXPORT, ('.json',), rb'"(classTitle|geometryType)"'),
    ('Labelbox JSON', _EXPORT, ('.json', '.ndjson'), rb'"(data_row|Labeled Data)"'),
    ('Datumaro JSON', _EXPORT, ('.json',), rb'"categories"\s*:\s*\{\s*"label"'),
    ('a SageMaker Ground Truth manifest', _EXPORT, ('.manifest', '.jsonl'), rb'"source-ref"'),
    ('DOTA labels', _EXPORT, ('.txt',), rb'(?m)^-?[\d.]+(%b){7}[ \t]+[^\d\s.-]' % _N),
    ('KITTI labels', _EXPORT, ('.txt',), rb'(?m)^[^\d\s]\S*(%b){14}' % _N),
    ('TFRecord data', _EXPORT, ('.tfrecord', '.tfrecords', '.record'), b''),
    ('a Parquet table', _EXPORT, ('.parquet',), b''),
    ('a QuPath project', 'Export its objects as GeoJSON', ('.qpproj', '.qpdata'), b''),
    ('a map layer', _LAYER, ('.kml', '.kmz', '.gml', '.fgb', '.gdbtable'), b''),
    ('a spreadsheet', 'Save it as CSV', ('.xlsx', '.xls', '.ods'), b''),
    (
        'an archive',
        'Unpack an archive first, and give --data the folder that comes out',
        ('.zip', '.tar', '.gz', '.tgz', '.bz2', '.xz', '.7z', '.rar'),
        b'',
    ),
)


def showing(source: Source, suffixes: tuple[str, ...], sign: bytes) -> list[Path]:
    """The files whose start has `sign`, among those that no reader has taken."""
    left = (file for file in source.files(*suffixes) if str(file) not in source.handled)
    return [file for file in left if re.search(sign, first_bytes(file))]


def refuse_unread_formats(files: Iterable[Path]) -> None:
    """Raise UserError if one of `files` is in a format that is known, but is not read."""
    groups = grouped(files, lambda file: (file.parent, file.suffix)).values()
    tried = [file for group in groups for file in group[:_TRIED]]
    for what, advice, suffixes, sign in _UNREAD:
        for file in tried:
            if file.name.lower().endswith(suffixes) and re.search(sign, first_bytes(file)):
                raise UserError(f'{file} is {what}, which --data does not read. {advice}.')
