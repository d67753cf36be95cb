"""The same RGB pixels from a path, an array or a PIL image."""

import os
import warnings

import numpy as np
from PIL import Image, ImageOps

from retina_plugin.errors import UserError
from retina_plugin.runtime.images.decoders import has_frames
from retina_plugin.runtime.images.input import Input
from retina_plugin.runtime.images.pictures import values_of
from retina_plugin.runtime.images.raster import Raster, open_raster
from retina_plugin.runtime.images.values import InMemory

ImageLike = str | os.PathLike[str] | np.ndarray | Image.Image | Raster


def open_image(image: ImageLike, reading: Input | None = None) -> Raster:
    """An image, turned as displayed. An array's channels count as a file's bands do.

    Raises:
        UserError: The file can't be read, or the array's layout or range would be a guess.
    """
    if isinstance(image, Raster):
        return image
    if isinstance(image, str | os.PathLike):
        if has_frames(path := os.path.expanduser(image)):
            warnings.warn(
                f'{path} has several frames or pages, and this reads only the first. '
                '`save_predictions` reads them all.',
                stacklevel=1,
            )
        return open_raster(path, reading)
    if isinstance(image, Image.Image):
        return Raster(InMemory(values_of(ImageOps.exif_transpose(image))), reading)
    if not isinstance(image, np.ndarray):
        raise UserError(f'An image is a path, an array or a PIL image, not {type(image).__name__}.')
    reading = reading or Input()
    if image.dtype != np.uint8 and not (reading.scaling and image.dtype.kind in 'uif'):
        raise UserError(f'The pixels are {image.dtype}. Convert them to uint8, from 0 to 255.')
    shape = (*image.shape, 1) if image.ndim == 2 else image.shape
    many_bands = reading.bands and len(shape) == 3 and shape[2] <= min(shape[:2])
    if len(shape) != 3 or not (shape[2] in (1, 3, 4) or many_bands) or not image.size:
        raise UserError(
            f'An image array is (height, width, 3) in RGB order, not {image.shape}. Move the '
            'channels last, give several images as a list, and choose among more bands with bands=.'
        )
    return Raster(InMemory(image, colours=min(shape[2], 3)), reading)
