"""What a picture is known by, whatever its file is called.

Model files hold fingerprints, so how one is made must not change.
"""

import hashlib
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from PIL.JpegImagePlugin import JpegImageFile

from retina_plugin.data.images.reading import ImageFile, read_all
from retina_plugin.errors import UserError
from retina_plugin.runtime.images.decoders import open_file
from retina_plugin.runtime.images.values import Samples, turned

SKETCH_LENGTH = 24
COLOUR_LENGTH = 8  # For each of the two colour channels.
FINGERPRINT = np.dtype(
    [
        ('stamp', '<u8'),  # The file's `ImageFile.stamp`.
        ('digest', '<u8'),  # Of its pixels. It is 0 for a picture that is unreadable or blank.
        ('encoding', '<u4'),  # Of its size and compression, which one camera's frames share.
        ('sketch', '<f2', SKETCH_LENGTH),  # Its broadest patterns of light and dark, or NaN.
        ('colour', '<f2', 2 * COLOUR_LENGTH),  # Likewise, of colour.
    ]
)
READ_WHOLE = 64_000_000  # Pixels. Of a larger image, a patch of each cell is read.

_CELLS = 32
_PATCH = 64  # Pixels.
_PATCHES = 16  # Across, and down.
_STRIPE = 2_000_000  # Pixels that are reduced at once.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_CHROMA = np.array([[-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]], np.float32)

_by_stamp: dict[int, bytes] = {}


def fingerprints_of(files: Sequence[ImageFile]) -> np.ndarray:
    """(N,) `FINGERPRINT` rows. A file is decoded once, until it changes."""
    stamps = [file.stamp() for file in files]
    unread = {stamp: file for stamp, file in zip(stamps, files) if stamp not in _by_stamp}
    found = read_all('Looking at images', _as_text, list(unread.values()))
    _by_stamp.update(zip(unread, map(bytes.fromhex, found)))
    return np.frombuffer(b''.join(_by_stamp[stamp] for stamp in stamps), FINGERPRINT)


def remember(fingerprints: np.ndarray) -> None:
    """Take these for any file that has one of their stamps, in place of decoding it."""
    stamped = fingerprints[fingerprints['stamp'] > 0]
    _by_stamp.update(zip(stamped['stamp'].tolist(), stamped.view(f'V{stamped.itemsize}').tolist()))


def is_remembered(file: ImageFile) -> bool:
    return file.stamp() in _by_stamp


def sketch_keys(fingerprints: np.ndarray) -> np.ndarray:
    """(N,) values that are equal where the sketches are."""
    return np.ascontiguousarray(fingerprints['sketch']).view(f'S{2 * SKETCH_LENGTH}').ravel()


def _as_text(file: ImageFile) -> str:
    return fingerprint_of(file).tobytes().hex()


def fingerprint_of(file: ImageFile) -> np.ndarray:
    """One `FINGERPRINT`. A picture that can't be decoded, or is blank, is a copy of no other."""
    found = np.zeros((), FINGERPRINT)
    found['stamp'] = file.stamp()
    found['sketch'] = np.nan
    pixels = hashlib.blake2b(digest_size=8)
    try:
        (grey, *colours), encoding = _cells(file, pixels)
    except (OSError, UserError, ValueError):  # Whatever reads the pixels says what is wrong.
        return found
    if np.ptp(grey) < 0.01:
        return found
    sketch = _waves(grey, 5)[:SKETCH_LENGTH]
    sketch[0] /= 8  # Decoders and JPEG's rounding shift the mean most.
    found['sketch'] = sketch
    if colours:
        found['colour'] = np.concatenate([_waves(channel, 3)[1:] for channel in colours])
    found['digest'] = int.from_bytes(pixels.digest(), 'little')
    found['encoding'] = zlib.crc32(repr(encoding).encode())
    return found


def patterns_of_boxes(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What objects of contrast 1 in (N, 4) boxes, from 0 to 1, add to a sketch and a colour."""
    edges = np.linspace(0, _CELLS, _CELLS + 1)
    x1, y1, x2, y2 = (_CELLS * boxes).T[..., None]
    across = np.diff(edges.clip(x1, x2))
    down = np.diff(edges.clip(y1, y2))
    covered = down.T @ across
    return _waves(covered, 5)[1:SKETCH_LENGTH], _waves(covered, 3)[1:]


def _waves(cells: np.ndarray, count: int) -> np.ndarray:
    """The first `count` x `count` terms of the cosine transform, in grey levels."""
    return cv2.dct(np.ascontiguousarray(cells))[:count, :count].ravel() / len(cells)


def _cells(file: ImageFile, pixels: Any) -> tuple[list[np.ndarray], object]:
    """The upright picture's mean grey in each cell, then any colour channels, and its encoding.

    Args:
        pixels: A hash, which is given the pixels that are read.
    """
    with open_file(file.path) as image:
        header = image.header
        try:
            channels, tables = _cells_of_jpeg(file.path, pixels)
        except SyntaxError:  # It is in another format.
            channels = _cells_of_samples(image.samples(1), pixels)
            tables = None
    if header.deep:
        gain = 128 / (np.sqrt(np.square(channels[0]).mean()) or 1)
        channels = [channel * gain for channel in channels]
    orientation = header.orientation_for(file.size)
    pixels.update(repr((header.stored, orientation)).encode())
    return [turned(channel, orientation) for channel in channels], (header.stored, tables)


def _cells_of_jpeg(path: str, pixels: Any) -> tuple[list[np.ndarray], object]:
    """A JPEG gives up a small copy for a fraction of the cost of its pixels."""
    with JpegImageFile(path) as image:
        is_stored_as_rgb = image.info.get('adobe_transform') == 0
        mode = 'L' if is_stored_as_rgb or image.mode != 'RGB' else 'YCbCr'
        _, (_, _, width, height) = image.draft(mode, (56, 56))  # type: ignore[misc]
        values = np.atleast_3d(np.asarray(image.convert(mode)))
        tables = image.quantization
    pixels.update(values.tobytes())
    down = _shares(height)
    across = _shares(width).T
    planes = np.moveaxis(values, 2, 0).astype(np.float32, order='C')
    return [down @ plane @ across for plane in planes], tables


def _cells_of_samples(samples: Samples, pixels: Any) -> list[np.ndarray]:
    height, width = samples.shape[:2]

    def planes(x1: int, y1: int, x2: int, y2: int) -> list[np.ndarray]:
        values, no_data = samples.read((x1, y1, min(x2, width), min(y2, height)))
        pixels.update(values.tobytes())
        values = np.nan_to_num(values[..., :3].astype(np.float32), posinf=0, neginf=0)
        if no_data is not None:
            values[no_data] = 0
        if samples.colours < 3:
            return [values[..., 0]]
        return [values @ weights for weights in (_LUMA, *_CHROMA)]

    if width * height > READ_WHOLE:
        middles = np.arange(_PATCHES) * 2 + 1
        means = [
            [plane.mean() for plane in planes(x, y, x + _PATCH, y + _PATCH)]
            for y in (middles * height // (2 * _PATCHES)).tolist()
            for x in (middles * width // (2 * _PATCHES)).tolist()
        ]
        return list(np.array(means, float).T.reshape(-1, _PATCHES, _PATCHES))
    across = _shares(width).T
    step = max(_STRIPE // width, 1)
    stripes = [
        [plane @ across for plane in planes(0, top, width, top + step)]
        for top in range(0, height, step)
    ]
    return [_shares(height) @ np.concatenate(channel) for channel in zip(*stripes)]


@lru_cache(64)
def _shares(extent: float) -> np.ndarray:
    """(cells, pixels) how much of each cell each pixel is. The last pixel may be a part of one."""
    before = np.linspace(0, extent, _CELLS + 1)[:, None] - np.arange(np.ceil(extent))
    return np.diff(before.clip(0, 1), axis=0) * (_CELLS / extent)
