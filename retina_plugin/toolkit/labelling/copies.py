"""Copies of images that every labelling tool shows as a model sees them.

Tools and their exports disagree about orientation tags, and a position is personal, so no copy has
any tags. A browser shows few formats, so each copy is an 8-bit JPEG or PNG.
"""

import os
import re
from pathlib import Path

from PIL import Image

from retina_plugin.files import new_file
from retina_plugin.runtime.images.decoders import open_file
from retina_plugin.runtime.images.raster import Raster
from retina_plugin.toolkit.predict.pictures import save_picture

SHOWN_PIXELS = 178_000_000  # Pillow, on which the tools are built, refuses more.
_PHOTOS = ('.jpg', '.jpeg', '.jpe', '.jfif', '.mpo', '.heic', '.heif', '.hif', '.avif')
_LONGEST_JPEG_SIDE = 65_500
_TILE = 512  # Pixels a side that are read at once.

_PNG_START = b'\x89PNG\r\n\x1a\n'
_PNG_END = b'IEND\xaeB`\x82'
_PNG_TAGS = re.compile(rb'eXIf|tEXt|iTXt|zTXt')

_JPEG_START = b'\xff\xd8'
_JPEG_END = b'\xff\xd9'
_JPEG_MARKER = re.compile(rb'\xff[^\x00\xff\xd0-\xd7]')  # The others occur among the pixels.
_JPEG_TAGS = re.compile(rb'\xff[\xe0-\xef\xfe]')  # Applications' segments, and comments.
_JPEG_COLOURS = (b'JFIF', b'ICC_PROFILE', b'Adobe')  # Those that say what the colours mean.


def save_copy(path: str, pixels: Raster, stem: Path) -> Path:
    """Save an image file as `stem` with a suffix, and give that path.

    An upright 8-bit JPEG or PNG is copied without its tags. Any other is encoded anew.
    """
    suffix = os.path.splitext(path)[1]
    content = _without_tags(path)
    if content is None:
        return save_pixels(pixels, stem, lossy=suffix.lower() in _PHOTOS)
    usual = ('.png',) if content.startswith(_PNG_START) else ('.jpg', '.jpeg')
    copy = Path(f'{stem}{suffix if suffix.lower() in usual else usual[0]}')
    with new_file(copy) as file:
        file.write(content)
    return copy


def save_pixels(pixels: Raster, stem: Path, lossy: bool) -> Path:
    """As a JPEG or a PNG. An image that is too large to show is a TIFF, which needs less memory."""
    width, height = pixels.size
    if width * height > SHOWN_PIXELS:
        return _save_tiff(pixels, Path(f'{stem}.tif'))
    picture = Image.new('RGB', pixels.size)
    for top in range(0, height, _TILE):
        picture.paste(Image.fromarray(pixels[top : top + _TILE, :width]), (0, top))
    is_jpeg = lossy and max(pixels.size) <= _LONGEST_JPEG_SIDE
    path = Path(f'{stem}.jpg' if is_jpeg else f'{stem}.png')
    save_picture(picture, path, quality=95)
    return path


def _save_tiff(pixels: Raster, path: Path) -> Path:
    import tifffile

    width, height = pixels.size
    tiles = (
        pixels[top : top + _TILE, left : left + _TILE]
        for top in range(0, height, _TILE)
        for left in range(0, width, _TILE)
    )
    with new_file(path) as file:
        tifffile.imwrite(
            file,
            tiles,
            shape=pixels.shape,
            dtype='uint8',
            photometric='rgb',
            tile=(_TILE, _TILE),
            compression='zlib',
            bigtiff=True,
            maxworkers=1,
        )
    return path


def _without_tags(path: str) -> bytes | None:
    """The file's bytes less its tags, or None if it can't be shown as it is stored."""
    with open_file(path) as image, open(path, 'rb') as file:
        if image.header.orientation != 1 or image.header.deep:
            return None
        start = file.read(len(_PNG_START))
        if start.startswith(_JPEG_START):
            return _bare_jpeg(start + file.read())
        if start != _PNG_START:
            return None
        content = start + file.read()
    # Encoding a PNG anew loses nothing, so a chance match among its pixels does no harm.
    return content if content.endswith(_PNG_END) and not _PNG_TAGS.search(content) else None


def _bare_jpeg(content: bytes) -> bytes:
    """The same pixels, bit for bit. What follows the picture, such as a phone's clip, goes too."""
    kept = [_JPEG_START]
    position = len(_JPEG_START)
    while marker := _JPEG_MARKER.search(content, position):
        start = marker.start()
        kept.append(content[position:start])
        if marker[0] == _JPEG_END:
            return b''.join([*kept, _JPEG_END])
        position = marker.end() + int.from_bytes(content[start + 2 : start + 4], 'big')
        segment = content[start:position]
        if not _JPEG_TAGS.match(segment) or segment[4:].startswith(_JPEG_COLOURS):
            kept.append(segment)
    return b''.join([*kept, content[position:]])
