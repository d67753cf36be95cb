"""The same RGB pixels from a path, an array or a PIL image."""

import contextlib
import os

import cv2
import numpy as np
from PIL import Image, ImageOps

from retina_plugin.data.images import decode_file, read_header
from retina_plugin.errors import UserError

ImageLike = str | os.PathLike[str] | np.ndarray | Image.Image
_HUGE = 50_000_000  # Pixels.
_MARK = (251, 3, 173)


def as_rgb(image: ImageLike) -> np.ndarray:
    """(H, W, 3) uint8 RGB, turned as displayed. Grey is repeated and alpha is dropped.

    Raises:
        UserError: The file can't be read, or the array's layout or range would be a guess.
    """
    if isinstance(image, str | os.PathLike):
        path = os.path.expanduser(image)
        pixels = _decode_in_place(path)
        if pixels is None:
            pixels = decode_file(path)
        # In bands, since OpenCV copies what it converts, and the image may be gigabytes.
        for band in np.array_split(pixels, len(pixels) // 256 + 1):
            band[:] = cv2.cvtColor(band, cv2.COLOR_BGR2RGB)
        return pixels
    if isinstance(image, Image.Image):
        image = _from_pil(image)
    if not isinstance(image, np.ndarray):
        raise UserError(f'An image is a path, an array or a PIL image, not {type(image).__name__}.')
    if image.dtype != np.uint8:
        raise UserError(f'The pixels are {image.dtype}. Convert them to uint8, from 0 to 255.')
    planes = image[..., None] if image.ndim == 2 else image
    if planes.ndim != 3 or planes.shape[2] not in (1, 3, 4) or not planes.size:
        raise UserError(
            f'An image array is (height, width, 3) in RGB order, not {image.shape}. Move the '
            'channels last, and give several images as a list.'
        )
    return planes.repeat(3, axis=2) if planes.shape[2] == 1 else planes[..., :3]


def _decode_in_place(path: str) -> np.ndarray | None:
    """A huge upright image's BGR pixels, without the second copy that decoding from bytes makes.

    Gives None where `decode_file` should read it, or say what is wrong with it.
    """
    # OpenCV takes a buffer from 4.10 on, and opens only ASCII paths on every system.
    with contextlib.suppress(OSError, cv2.error):
        header = read_header(path)
        width, height = header.stored
        if width * height >= _HUGE and header.orientation == 1 and path.isascii():
            flags = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
            # Given a buffer, OpenCV reports no failure. A marked corner that stays marked does.
            pixels, corners = np.empty((height, width, 3), np.uint8), np.ix_([0, -1], [0, -1])
            pixels[corners] = _MARK
            pixels = cv2.imread(path, dst=pixels, flags=flags)  # type: ignore[assignment]
            if pixels is not None and (pixels[corners] != _MARK).any(axis=2).all():
                return pixels
    return None


def _from_pil(image: Image.Image) -> np.ndarray:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith('I;16'):  # As from a file. `convert` would turn all above 255 white.
        return (np.asarray(image) >> 8).astype(np.uint8)
    return np.asarray(image if image.mode in ('I', 'F') else image.convert('RGB'))
