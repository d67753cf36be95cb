"""Copies of images that every labelling tool shows as a model sees them.

Tools and their exports disagree about orientation tags, so no copy has one. A browser shows few
formats, so each copy is an 8-bit JPEG or PNG.
"""

import os
import shutil
import struct
import zlib
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from retina_plugin.runtime.images.decoders import open_file
from retina_plugin.runtime.images.raster import Raster

SHOWN_PIXELS = 178_000_000  # Pillow, on which the tools are built, refuses more.
_PNG = b'\x89PNG\r\n\x1a\n'
_SUFFIXES = {b'\xff\xd8\xff': ('.jpg', '.jpeg'), _PNG: ('.png',)}
_PHOTOS = ('.jpg', '.jpeg', '.jpe', '.jfif', '.mpo', '.heic', '.heif', '.hif', '.avif')
_STRIPE = 2_000_000  # Pixels that are encoded at once.


def save_copy(path: str, pixels: Raster, stem: Path) -> tuple[Path, bool]:
    """Save an image file as `stem` with a suffix. Gives that path, and whether it was encoded anew.

    One that is too large to show is copied as it is.
    """
    suffix = os.path.splitext(path)[1]
    if pixels.size[0] * pixels.size[1] <= SHOWN_PIXELS:
        usual = _plain_suffixes(path)
        if not usual:
            return save_pixels(pixels, stem, lossy=suffix.lower() in _PHOTOS), True
        suffix = suffix if suffix.lower() in usual else usual[0]
    return Path(shutil.copyfile(path, f'{stem}{suffix}')), False


def save_pixels(pixels: Raster, stem: Path, lossy: bool) -> Path:
    """As JPEG, which needs the whole image in memory, or as PNG, which does not."""
    lossy = lossy and max(pixels.size) <= 65_500  # JPEG's limit.
    with open(path := Path(f'{stem}.jpg' if lossy else f'{stem}.png'), 'wb') as file:
        if lossy:
            Image.fromarray(pixels.read()[0]).save(file, 'JPEG', quality=95, subsampling=0)
        else:
            _write_png(pixels, file)
    return path


def _plain_suffixes(path: str) -> tuple[str, ...]:
    """Those of its format, if it is an upright 8-bit JPEG or PNG."""
    with open_file(path) as image, open(path, 'rb') as file:
        start, plain = file.read(len(_PNG)), image.header.orientation == 1 and not image.header.deep
    return next((some for sign, some in _SUFFIXES.items() if plain and start.startswith(sign)), ())


def _write_png(pixels: Raster, file: BinaryIO) -> None:
    """A stripe at a time. Pillow, OpenCV and rasterio would each hold the whole image."""

    def chunk(kind: bytes, content: bytes) -> None:
        file.write(struct.pack('>I', len(content)) + kind + content)
        file.write(struct.pack('>I', zlib.crc32(kind + content)))

    (width, height), packer = pixels.size, zlib.compressobj(1)
    file.write(_PNG)
    chunk(b'IHDR', struct.pack('>IIBBBBB', width, height, 8, 2, 0, 0, 0))  # 8-bit RGB.
    step = max(_STRIPE // width, 1)
    for top in range(0, height, step):
        stripe = pixels[top : top + step, :width]
        # Each row starts with 1, which says that a pixel is stored less the one to its left.
        rows = np.diff(stripe, axis=1, prepend=np.uint8(0)).reshape(len(stripe), -1)
        chunk(b'IDAT', packer.compress(np.insert(rows, 0, 1, axis=1).tobytes()))
    chunk(b'IDAT', packer.flush())
    chunk(b'IEND', b'')
