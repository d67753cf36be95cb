"""An image as a model sees it: upright 8-bit RGB, read a window at a time."""

import copy
import itertools
import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import cv2
import numpy as np

from retina_plugin.errors import UserError
from retina_plugin.runtime.images.decoders import open_file
from retina_plugin.runtime.images.input import Input, Scaling
from retina_plugin.runtime.images.resizing import opencv_resize
from retina_plugin.runtime.images.values import Block, Samples, Size, Window

PERCENTILES = (0.1, 99.9)  # Of the values, those that become black and white.
_PROBE, _PROBES = 256, 6  # A scaling looks at up to 6 x 6 windows of 256 px in an image.
_GLINTS = 0.02  # Up to this share of an image may be saturated without being its subject.
_STRIPE = 8_000_000  # Pixels that are reduced at once.
_STRETCHED = (
    'No scaling is known for 16-bit or float images, so each is stretched over its own range of '
    'values. Training on such images works out one scaling for them all.'
)


def open_raster(
    path: str | os.PathLike[str], reading: Input | None = None, declared: Size | None = None
) -> 'Raster':
    """Open an image file, as displayed unless only the stored pixels fit the `declared` size.

    An upright TIFF is decoded as its windows are read. Any other image is decoded now, once.

    Raises:
        UserError: It is missing, damaged or too large, or which bands to use is not settled.
    """
    with open_file(os.fspath(path)) as image:
        return Raster(image.samples(image.header.orientation_for(declared)), reading, image.path)


class Raster:
    """An image's chosen bands as RGB. Slicing it, as `raster[y1:y2, x1:x2]`, gives an array.

    Raises:
        UserError: Which bands to use is not settled, or a window turns out to be damaged.
    """

    def __init__(
        self, samples: Samples, reading: Input | None = None, name: str = 'The image'
    ) -> None:
        self._samples = samples
        self._reading = reading or Input()
        self.name = name
        self._bands = chosen_bands(name, samples.shape[2], samples.colours, self._reading.bands)
        self._corner = (0, 0)
        self._own: list[Scaling] = []  # Worked out once, for this and for its parts.
        self.size: Size = samples.shape[1], samples.shape[0]
        self.deep = samples.dtype != np.uint8

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size[1], self.size[0], 3

    def within(self, window: Sequence[int]) -> 'Raster':
        """A part of this, as an image of its own. The window is cut to the image."""
        x1, y1, x2, y2 = np.clip(window, 0, self.size * 2).astype(int).tolist()
        part = copy.copy(self)
        part._corner = self._corner[0] + x1, self._corner[1] + y1
        part.size = x2 - x1, y2 - y1
        return part

    def read(self, window: Sequence[int] | None = None, *, bgr: bool = False) -> Block:
        """An xyxy window's (H, W, 3) uint8 pixels, and its no-data mask if it has one.

        The pixels may share memory with this object.
        """
        pixels, no_data = self.strided(window)
        return _contiguous(pixels[..., ::-1] if bgr else pixels), no_data

    def strided(self, window: Sequence[int] | None = None) -> Block:
        """As `read`, but in whatever order the pixels lie in memory, which can save a copy."""
        values, no_data = self._values(window)
        if self.deep:
            low, high = self._reading.scaling or self._own_scaling()
            with np.errstate(over='ignore', invalid='ignore'):
                values = (values.astype(np.float32) - low) * (256 / (high - low))
            if no_data is not None:
                values[no_data] = 0
            values = values.clip(0, 255, out=values).astype(np.uint8)
        return values, no_data

    def check(self, side: int | None = None) -> None:
        """Raise now what reading would raise: whole, or by windows of that `side`."""
        side = side or max(self.size)
        for y, x in itertools.product(*(range(0, length, side) for length in self.shape[:2])):
            self._values((x, y, x + side, y + side))

    def __getitem__(self, part: tuple[slice, slice]) -> np.ndarray:
        (y1, y2, _), (x1, x2, _) = (one.indices(side) for one, side in zip(part, self.shape))
        return self.read((x1, y1, max(x1, x2), max(y1, y2)))[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.read()[0], dtype, copy=bool(copy) or None)

    def overview(self, longest: int) -> np.ndarray:
        """The whole image in RGB, reduced until no side is over `longest`, a stripe at a time."""
        width, height = self.size
        scale = min(longest / max(self.size), 1)
        across, down = (max(round(side * scale), 1) for side in self.size)
        small = np.empty((down, across, 3), np.uint8)
        edges = [*range(0, down, max(int(_STRIPE / width * scale), 1)), down]
        for top, bottom in itertools.pairwise(edges):
            window = 0, round(top * height / down), width, round(bottom * height / down)
            stripe, _ = self.strided(window)
            small[top:bottom] = opencv_resize(stripe, (across, bottom - top), cv2.INTER_AREA)
        return small

    def probe(self) -> np.ndarray:
        """Values of the chosen bands from all over the image, less no-data areas and hot pixels."""
        xs, ys = (
            np.linspace(0, max(side - _PROBE, 0), min(-(-side // _PROBE), _PROBES)).astype(int)
            for side in self.size
        )
        step = 1 if len(xs) * len(ys) <= 4 else 3
        found = []
        smooth = []
        for y, x in itertools.product(ys, xs):
            values, no_data = self._values((x, y, x + _PROBE, y + _PROBE))
            with np.errstate(over='ignore'):
                medians = cv2.medianBlur(np.nan_to_num(values.astype(np.float32, 'C')), 3)
            has_data = np.ones(values.shape[:2], bool) if no_data is None else ~no_data
            found.append(values[has_data][::step])
            smooth.append(medians[has_data][::step])
        return _without_strays(np.concatenate(found).ravel(), np.concatenate(smooth).ravel())

    def _values(self, window: Sequence[int] | None) -> Block:
        part = self if window is None else self.within(window)
        (x, y), (width, height) = part._corner, part.size
        whole: Window = x, y, x + width, y + height
        values, no_data = self._samples.read(whole)
        values = values[..., :3] if self._bands == [0, 1, 2] else values[..., self._bands]
        if values.dtype.kind == 'f':
            unknown = np.asarray(~np.isfinite(values).all(axis=2))
            no_data = unknown if no_data is None else no_data | unknown
        return values, no_data if no_data is not None and no_data.any() else None

    def _own_scaling(self) -> Scaling:
        """For a model that has none: the top 8 bits if they show a picture, else a stretch."""
        if not self._own:
            values = Raster(self._samples, self._reading).probe()
            stretch = scaling_of([values])
            fills_16_bits = values.dtype == np.uint16 and stretch[1] >= 1 << 14
            self._own.append((0, 1 << 16) if fills_16_bits else stretch)
            if not fills_16_bits:
                warnings.warn(_STRETCHED, stacklevel=1)
        return self._own[0]


def _without_strays(values: np.ndarray, medians: np.ndarray) -> np.ndarray:
    """Drop what lies far outside the picture's range: stuck pixels and lines, and glints.

    That range is of the `medians` of 3 x 3 pixels, in which no speck or line is left.
    """
    if values.dtype.kind in 'iu':
        saturated = medians == np.iinfo(values.dtype).max
        medians = medians[~saturated] if saturated.sum() < _GLINTS * len(medians) else medians
    if not len(medians) or medians.min() == medians.max():
        return values  # On an even ground, the specks are the picture.
    low = np.float64(medians.min())
    high = np.float64(medians.max())
    margin = 2 * (high - low)
    return values[(values >= low - margin) & (values <= high + margin)]


def scaling_of(probes: Iterable[np.ndarray]) -> Scaling:
    """The values that become black and white, given `Raster.probe` of some images."""
    values = np.concatenate([one.astype(np.float64) for one in probes])
    if not len(values):
        return 0, 1
    low, high = np.percentile(values, PERCENTILES)
    if low == high:  # A few bright specks on an even ground.
        low, high = values.min(), values.max()
    return float(low), float(high if high > low else low + max(abs(low), 1))


def on_data(boxes: np.ndarray, no_data: np.ndarray | None) -> np.ndarray:
    """(N,) which xyxy boxes have data under at least half of their area."""
    if no_data is None:
        return np.ones(len(boxes), bool)
    height, width = no_data.shape
    low = np.floor(np.nan_to_num(boxes[:, :2])).clip(0, (width - 1, height - 1)).astype(int)
    high = np.ceil(np.nan_to_num(boxes[:, 2:])).clip(low + 1, (width, height)).astype(int)
    sums = cv2.integral(np.ascontiguousarray(no_data).view(np.uint8))
    (x1, y1), (x2, y2) = low.T, high.T
    return 2 * (sums[y2, x2] - sums[y1, x2] - sums[y2, x1] + sums[y1, x1]) <= (high - low).prod(1)


def chosen_bands(name: str, count: int, colours: int, bands: Sequence[int] | None) -> list[int]:
    """The places of red, green and blue among `count` bands."""
    if bands is None and colours not in (1, 3):
        raise UserError(
            f'{name} has {count} bands, which are not grey or RGB with or without alpha. Say '
            'which to use, such as --bands 3,2,1 for red, green and blue, or --bands 1 for grey.'
        )
    if bands is not None and max(bands) > count:
        raise UserError(
            f'{name} has no band {max(bands)}: it has {count}. The bands in use are '
            f'{",".join(map(str, bands))}. Choose others with --bands.'
        )
    chosen = [band - 1 for band in bands] if bands else list(range(colours))
    return chosen * 3 if len(chosen) == 1 else chosen


def _contiguous(pixels: np.ndarray) -> np.ndarray:
    if pixels.size and pixels.strides[1:] == (3, -1) and pixels.strides[0] > 0:
        return cv2.cvtColor(pixels[..., ::-1], cv2.COLOR_BGR2RGB)  # Far faster than NumPy's copy.
    # NumPy calls a reversed axis of length 1 contiguous, and torch refuses it.
    return pixels.copy() if min(pixels.strides) < 0 else np.ascontiguousarray(pixels)
