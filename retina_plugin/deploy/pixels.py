"""The same RGB pixels from a path, an array or a PIL image."""

import os

import cv2
import numpy as np
from PIL import Image, ImageOps

from retina_plugin.data.images import decode_file
from retina_plugin.errors import UserError

ImageLike = str | os.PathLike[str] | np.ndarray | Image.Image


def as_rgb(image: ImageLike) -> np.ndarray:
    """(H, W, 3) uint8 RGB, turned as displayed. Grey is repeated and alpha is dropped.

    Raises:
        UserError: The file can't be read, or the array's layout or range would be a guess.
    """
    if isinstance(image, str | os.PathLike):
        pixels = decode_file(os.path.expanduser(image))
        return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, dst=pixels)  # In place: it may be gigabytes.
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


def _from_pil(image: Image.Image) -> np.ndarray:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith('I;16'):  # As from a file. `convert` would turn all above 255 white.
        return (np.asarray(image) >> 8).astype(np.uint8)
    return np.asarray(image if image.mode in ('I', 'F') else image.convert('RGB'))
