"""The first and last steps that `RetinaDataset` puts in place of stock's, and one resize."""

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import mmcv
import numpy as np
from mmcv.transforms import BaseTransform, LoadImageFromFile
from mmdet.datasets.transforms import PackDetInputs, Resize
from mmdet.registry import TRANSFORMS

from retina_plugin.compat import thin_images
from retina_plugin.errors import UserError
from retina_plugin.runtime.images.input import Input, Scaling
from retina_plugin.runtime.images.raster import Raster, open_raster
from retina_plugin.runtime.images.resizing import ResizeRule


@TRANSFORMS.register_module()
class LoadOrientedImage(LoadImageFromFile):
    """Loads a local file in the orientation that its boxes were drawn in.

    That is the displayed one, unless only the stored one fits the sample's `width` and `height`.
    A sample with a `raster`, as `TiledDataset` makes them, gets that in place of the whole file.
    A file that can't be read raises UserError, which names it.

    Args:
        tile, bands, scaling: As in `Input`. In a test pipeline they become the run's.
    """

    def __init__(
        self,
        *args: Any,
        tile: int | None = None,
        bands: Sequence[int] | None = None,
        scaling: Scaling | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.input = Input().changed(tile=tile, bands=bands, scaling=scaling)
        if self.input.given() and self.color_type != 'color':
            raise UserError(f"Tiles, bands and scaling need color_type='color', not {self}.")

    def open(self, sample: Mapping[str, Any]) -> Raster:
        """The sample's whole image."""
        declared = sample.get('width', 0), sample.get('height', 0)
        return open_raster(sample['img_path'], self.input, declared)

    def transform(self, results: dict) -> dict:
        thin_images.install()  # Here, as a spawned worker never calls `__init__`.
        if 'raster' in results:  # A copy, as transforms may write to it and it is used again.
            image = results.pop('raster').read(bgr=True)[0].copy()
        elif self.color_type == 'color':
            image, results['no_data'] = self.open(results).read(bgr=True)
        elif self.color_type == 'grayscale':
            image = mmcv.bgr2gray(self.open(results).read(bgr=True)[0])
        else:  # The other types ask for the values or the orientation as they are stored.
            self.open(results)  # It names a missing or damaged file.
            image = super().transform(results)['img']
        results['img'] = image.astype(np.float32) if self.to_float32 else image
        results['img_shape'] = results['ori_shape'] = image.shape[:2]
        results.setdefault('scale_factor', (1.0, 1.0))  # Heads need it, though nothing resizes.
        return results


class PackPlanes(PackDetInputs):
    """`PackDetInputs`, with OpenCV to split the channels. Torch takes longer than the resize."""

    def transform(self, results: dict) -> dict:
        image = results.get('img')
        if type(image) is np.ndarray and image.dtype == np.uint8 and image.shape[2:] == (3,):
            # Stock's transposing then finds nothing to copy.
            results = {**results, 'img': _planes_of(image).transpose(1, 2, 0)}
        return super().transform(results)


def _planes_of(image: np.ndarray) -> np.ndarray:
    """(H, W, 3) bytes as a new, contiguous (3, H, W) array."""
    planes = np.empty((3, *image.shape[:2]), np.uint8)
    is_mirrored = image.strides[1] < 0  # Stock flips by a view, which OpenCV would copy slowly.
    cv2.split(image[:, ::-1] if is_mirrored else image, list(planes))
    if is_mirrored:
        for plane in planes:
            cv2.flip(plane, 1, dst=plane)
    return planes


@TRANSFORMS.register_module()
class TorchvisionResize(BaseTransform):
    """`Resize` with `keep_ratio`, but the size is rounded down and the pixels are not rounded."""

    def __init__(self, scale: Sequence[int]) -> None:
        self.rule = ResizeRule((scale[0], scale[1]), interpolation='torchvision')

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        height, width = results['img'].shape[:2]
        results['img'] = results['img'].astype(np.float32)
        return Resize(scale=self.rule.size(width, height)).transform(results)
