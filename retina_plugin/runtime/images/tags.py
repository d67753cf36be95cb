"""TIFF's directories of tags, which is also how EXIF is stored, for where there is only OpenCV."""

import struct
from collections.abc import Iterator

Directory = dict[int, tuple]  # Each tag's whole numbers, or its text as one bytes value.

ORIENTATION = 274
_BYTE_ORDERS = {b'II': '<', b'MM': '>'}
_TYPES = {1: 'B', 2: 's', 3: 'H', 4: 'I', 8: 'h', 9: 'i'}  # TIFF's numbers for struct's letters.
_ENTRY_BYTES = 12


def directories(content: bytes, wanted: set[int]) -> Iterator[Directory]:
    """The `wanted` tags of each directory in turn.

    Raises:
        KeyError, struct.error: It is not a TIFF, or is garbled where it is being read.
    """
    order = _BYTE_ORDERS[content[:2]]
    (start,) = struct.unpack_from(f'{order}I', content, 4)
    visited = {0}  # Which marks the end.
    while start not in visited:
        visited.add(start)
        (count,) = struct.unpack_from(f'{order}H', content, start)
        end = start + 2 + count * _ENTRY_BYTES
        directory: Directory = {}
        for entry in range(start + 2, end, _ENTRY_BYTES):
            tag, kind, length, place = struct.unpack_from(f'{order}HHII', content, entry)
            if tag in wanted and kind in _TYPES:
                values = struct.Struct(f'{order}{length}{_TYPES[kind]}')
                is_inline = values.size <= 4
                directory[tag] = values.unpack_from(content, entry + 8 if is_inline else place)
        yield directory
        (start,) = struct.unpack_from(f'{order}I', content, end)


def exif_orientation(exif: bytes) -> object:
    """The tag's value, or None. Viewers show a photo with a garbled one as it is stored."""
    while exif.startswith(b'Exif\0\0'):
        exif = exif[6:]
    try:
        return next(directories(exif, {ORIENTATION}))[ORIENTATION][0]
    except (LookupError, StopIteration, struct.error):
        return None
