"""JPEG and PNG files, which need only OpenCV. It has no call for a header, so that is read here."""

import io
import math
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import cv2
import numpy as np

from retina_plugin.optional import require
from retina_plugin.runtime.images.tags import exif_orientation
from retina_plugin.runtime.images.values import (
    Header,
    InMemory,
    Page,
    naming_damage,
    refuse_too_many_pixels,
)

JPEG = b'\xff\xd8\xff'  # How each starts.
PNG = b'\x89PNG\r\n\x1a\n'
TOO_LARGE = 'Save it as a tiled TIFF, and use --tile.'

# OpenCV gives the pixels of stock MMDetection, and all 16 bits of a colour. Pillow keeps 8.
_FLAGS = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
# By EXIF orientation, once the sides are swapped: 1 mirrors, 0 turns upside down, and -1 does both.
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}

# A JPEG's markers, each of which follows a byte of 0xFF.
_EXIF = 0xE1
_SCAN = 0xDA
_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_WITHOUT_CONTENT = {0x00, 0x01, 0xFF, *range(0xD0, 0xDA)}
_END = b'\xff\xd9'


class Photo:
    """An open JPEG or PNG file. It has three bands, as grey is repeated and alpha is dropped.

    Raises:
        DamagedImage: It is cut short or garbled, here or when it is checked or decoded.
        UserError: It is past the limit on pixels.
    """

    colours = 3

    def __init__(self, path: str, file: BinaryIO) -> None:
        self.path = path
        self._file = file
        with naming_damage(path):
            file.seek(0)
            self._is_png = file.read(len(PNG)) == PNG
            self.header = _png_header(file) if self._is_png else _jpeg_header(file)
            width, height = self.header.stored
            if not width or not height:
                raise ValueError('it states no size')
        refuse_too_many_pixels(path, self.header.stored, TOO_LARGE)
        self.shape = height, width, 3

    def check(self) -> None:
        """Raise if the pixels are cut short, without decoding them where that can be told."""
        with naming_damage(self.path):
            if self._is_png:
                for _ in _png_chunks(self._file):
                    pass
                return
            self._file.seek(-len(_END), io.SEEK_END)
            if self._file.read() != _END:
                self.samples(1)

    def samples(self, turn: int) -> InMemory:
        """Its RGB values, decoded now, in that orientation."""
        with naming_damage(self.path):
            self._file.seek(0)
            content = self._file.read()
            # A download that stopped early can leave zeros, which decode without an error.
            ends_in_zeros = not self._is_png and content.endswith(bytes(16))
            if ends_in_zeros and content.rfind(_END) < content.rfind(bytes([0xFF, _SCAN])):
                raise EOFError('its pixels give way to zeros')
            return InMemory(decode(content, turn))

    def pages(self) -> Iterator[Page]:
        """Each frame of an animated PNG in turn."""
        require('PIL', f'The animation {self.path}')
        from retina_plugin.runtime.images.pictures import Picture

        return Picture(self.path, self._file).pages()

    def held_bytes(self, tile: int, turn: int) -> int:
        """What `samples` keeps decoded, which is all of it."""
        return math.prod(self.shape) * (2 if self.header.deep else 1)


def decode(content: bytes, orientation: int = 1) -> np.ndarray:
    """A file's (H, W, 3) RGB values in that orientation, by OpenCV. Raises EOFError if it fails."""
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), _FLAGS)
    if pixels is None:
        raise EOFError('its pixels could not be decoded')
    # Each read of a turned view would be a copy by NumPy, which takes longer than decoding.
    if orientation >= 5:
        pixels = cv2.transpose(pixels)
    if orientation in _FLIPS:
        cv2.flip(pixels, _FLIPS[orientation], dst=pixels)
    return pixels[..., ::-1]


def _jpeg_header(file: BinaryIO) -> Header:
    size = 0, 0
    exif = b''
    for marker, content in _jpeg_segments(file):
        if marker == _EXIF and content.startswith(b'Exif\0\0'):
            exif += content[6:]
        elif marker in _FRAMES:
            bits, height, width = struct.unpack_from('>BHH', content)
            if bits != 8:
                raise ValueError(f'it has {bits} bits a colour, and a JPEG usually has 8')
            size = width, height
    return Header.of(size, exif_orientation(exif), deep=False, has_frames=False)


def _jpeg_segments(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Each marker and its content, up to the pixels. Stray bytes between them are passed over."""
    file.seek(2)
    previous = 0
    while True:
        (marker,) = _read(file, 1)
        if previous != 0xFF or marker in _WITHOUT_CONTENT:
            previous = marker
        elif marker == _SCAN:
            return
        else:
            length = int.from_bytes(_read(file, 2), 'big')  # It counts its own two bytes.
            yield marker, _read(file, max(length - 2, 0))
            previous = 0


def _png_header(file: BinaryIO) -> Header:
    chunks = dict(_png_chunks(file, until=b'IDAT'))
    width, height, bits = struct.unpack_from('>IIB', chunks[b'IHDR'])
    frames = int.from_bytes(chunks.get(b'acTL', b'')[:4], 'big')
    if b'fcTL' not in chunks:  # The first picture is then not one of the animation's frames.
        frames += 1
    orientation = exif_orientation(chunks.get(b'eXIf', b''))
    return Header.of((width, height), orientation, deep=bits == 16, has_frames=frames > 1)


def _png_chunks(file: BinaryIO, until: bytes = b'IEND') -> Iterator[tuple[bytes, bytes]]:
    """Each chunk's name and content, once its checksum has been found right."""
    file.seek(len(PNG))
    while True:
        length, name = struct.unpack('>I4s', _read(file, 8))
        if name == until:
            return
        content = _read(file, length)
        if zlib.crc32(content, zlib.crc32(name)) != int.from_bytes(_read(file, 4), 'big'):
            raise ValueError(f'the checksum of its {name!r} chunk is wrong')
        yield name, content


def _read(file: BinaryIO, length: int) -> bytes:
    content = file.read(length)
    if len(content) < length:
        raise EOFError('it ends too soon')
    return content
