"""The resize rule: how an image is brought to the size that the network is given."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from retina_plugin.errors import UserError
from retina_plugin.optional import require
from retina_plugin.runtime.images.values import Size

MAX_SIDE = 16384
_OPENCV_INTERPOLATIONS = dict(
    nearest='INTER_NEAREST',
    bilinear='INTER_LINEAR',
    bicubic='INTER_CUBIC',
    area='INTER_AREA',
    lanczos='INTER_LANCZOS4',
)
_OPENCV_BORDERS = dict(
    constant='BORDER_CONSTANT',
    edge='BORDER_REPLICATE',
    reflect='BORDER_REFLECT_101',
    symmetric='BORDER_REFLECT',
)
RESIZES = ('Resize', 'FixScaleResize', 'FixShapeResize', 'ResizeShortestEdge', 'TorchvisionResize')
_CHOICES = dict(
    interpolation=(*_OPENCV_INTERPOLATIONS, 'torchvision'),
    method=RESIZES,
    backend=('cv2', 'pillow'),
    pad_mode=tuple(_OPENCV_BORDERS),
)
_ALWAYS_STATED = ('scale', 'keep_ratio', 'interpolation')


@dataclass(frozen=True)
class ResizeRule:
    """One of MMDetection's resizing steps, and then its `Pad`. Either may be absent.

    Attributes:
        scale: With `keep_ratio`, the limits on the longer and the shorter side, in either order.
            Without it, the width and the height.
        factor: What the width and the height are multiplied by, where there is no `scale`.
        method: The stock transform, as each rounds in its own way. For FixShapeResize, `scale`
            is always the width and the height. For ResizeShortestEdge it is the shorter side and
            the limit on the longer.
        pad_size, pad_square, pad_divisor: What the image is padded to, on the right and below.
        pad_value: A grey level, or red, green and blue.
        within: A width and height that a larger result is shrunk to fit, for a fixed-shape file.
    """

    scale: Size | None = None
    keep_ratio: bool = True
    interpolation: str = 'bilinear'
    factor: tuple[float, float] | None = None
    method: str = 'Resize'
    backend: str = 'cv2'
    pad_size: Size | None = None
    pad_square: bool = False
    pad_divisor: int = 1
    pad_value: float | tuple[float, ...] = 0
    pad_mode: str = 'constant'
    within: Size | None = None

    def __post_init__(self) -> None:
        for size in (self.scale, self.pad_size, self.within, (self.pad_divisor,) * 2):
            if size is not None and not _is_pair(size, int, MAX_SIDE):
                raise UserError(f'Resize needs a scale of two sides up to {MAX_SIDE}, not {size}.')
        if self.factor is not None and not _is_pair(self.factor, int | float, 64):
            raise UserError(f'Resize needs a scale_factor of up to 64, not {self.factor}.')
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise UserError(f'Resize has no {name} {getattr(self, name)!r}.')

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> 'ResizeRule':
        """Undo `as_dict`, also after a trip through JSON."""
        pairs = {key: tuple(value) for key, value in values.items() if isinstance(value, list)}
        return cls(**{**values, **pairs})

    def as_dict(self) -> dict[str, Any]:
        """The scale, `keep_ratio` and the interpolation, and any other field that is set."""
        return {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if field.name in _ALWAYS_STATED or getattr(self, field.name) != field.default
        }

    @property
    def only_fits(self) -> bool:
        """Whether it is the usual rule: bilinear, keeping the ratio, with no padding."""
        return bool(self.scale) and self == ResizeRule(self.scale, within=self.within)

    @property
    def longer_side(self) -> int | None:
        """The limit on the longer side, or None if that follows the image's own size."""
        return max(self.scale) if self.scale and max(self.scale) < MAX_SIDE else None

    def size(self, width: int, height: int) -> Size:
        """The width and height that an image is resized to, before any padding."""
        size = _scaled(self._stock_size(width, height), 1)
        if self.within is None:
            return size
        return _scaled(size, min(1, self.within[0] / size[0], self.within[1] / size[1]))

    def input_size(self, width: int, height: int) -> Size:
        """The width and height that the network is given."""
        size = np.array(self.size(width, height))
        size = np.maximum(size, size.max() if self.pad_square else self.pad_size or 0)
        size = -(-size // self.pad_divisor) * self.pad_divisor
        width, height = np.minimum(size, self.within or size).tolist()
        return width, height

    def factors(self, width: int, height: int) -> tuple[float, float]:
        """What x and y in an image of this size are multiplied by."""
        if self.method == 'FixShapeResize' and self.keep_ratio and self.scale and not self.within:
            factor = min(self.scale[0] / width, self.scale[1] / height)  # Unrounded, as in stock.
            return factor, factor
        size = self.size(width, height)
        return size[0] / width, size[1] / height

    def describe(self) -> str:
        """The size in words, such as 'up to 384 x 288'."""
        if self.scale and self.method == 'ResizeShortestEdge':
            return f'{self.scale[0]} on the shorter side'
        if self.scale:
            size = f'{self.scale[0]} x {self.scale[1]}'
            return f'up to {size}' if self.keep_ratio else size
        if self.factor:
            return f"{max(self.factor):g} times each image's size"
        return "each image's own size"

    def _stock_size(self, width: int, height: int) -> Size:
        own, scale = (width, height), self.scale
        if scale is None:
            if self.factor is None:
                return own
            scale = _scaled(own, *self.factor)
        elif self.method == 'ResizeShortestEdge':
            factor = scale[0] / min(own)
            scale = _scaled(own, factor * min(1, scale[1] / (factor * max(own))))
        elif self.method == 'FixShapeResize' and self.keep_ratio:
            scale = _scaled(own, min(scale[0] / width, scale[1] / height))
        if not self.keep_ratio:
            return scale
        factor = min(min(scale) / min(own), max(scale) / max(own))
        if self.method == 'FixScaleResize' or self.interpolation == 'torchvision':
            return int(width * factor), int(height * factor)  # These round down.
        return _scaled(own, factor)


def _is_pair(values: Any, kind: Any, limit: int) -> bool:
    return len(values) == 2 and all(isinstance(one, kind) and 0 < one <= limit for one in values)


def _scaled(size: Size, x: float, y: float | None = None) -> Size:
    return max(math.floor(size[0] * x + 0.5), 1), max(math.floor(size[1] * (y or x) + 0.5), 1)


def resize(image: np.ndarray, rule: ResizeRule | None) -> np.ndarray:
    """Resize and pad an (H, W, 3) RGB image, as mmcv does. With no rule it keeps its size."""
    if rule is None:
        return image
    import cv2  # A command's options import this module, and `--help` should not wait for OpenCV.

    own = image.shape[1], image.shape[0]
    size = rule.size(*own)
    if rule.interpolation == 'torchvision':  # It does not round the pixels.
        image = cv2.resize(image.astype(np.float32), size, interpolation=cv2.INTER_LINEAR)
    elif rule.backend == 'pillow':
        pillow = require('PIL.Image', "This model's way of resizing")
        method = pillow.Resampling[rule.interpolation.upper()]
        image = np.array(pillow.fromarray(image).resize(size, method))
    else:
        method = getattr(cv2, _OPENCV_INTERPOLATIONS[rule.interpolation])
        image = opencv_resize(image, size, method)
    right, below = np.subtract(rule.input_size(*own), size).tolist()
    if not right and not below:
        return image
    border = getattr(cv2, _OPENCV_BORDERS[rule.pad_mode])
    color = np.broadcast_to(rule.pad_value, 3).tolist()
    return cv2.copyMakeBorder(image, 0, below, 0, right, border, value=color)


def opencv_resize(image: np.ndarray, size: Size, method: int) -> np.ndarray:
    """`cv2.resize`. An RGB view of BGR memory is put in order once it is small, and not before."""
    import cv2

    if image.strides[1:] != (3, -1):
        return cv2.resize(image, size, interpolation=method)
    resized = cv2.resize(image[..., ::-1], size, interpolation=method)
    return cv2.cvtColor(resized, cv2.COLOR_BGR2RGB, dst=resized)
