"""A model's input: how an image file becomes the pixels that the network is given."""

import math
from dataclasses import asdict, dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from retina_plugin.errors import UserError
from retina_plugin.runtime.images.resizing import MAX_SIDE, ResizeRule

MIN_TILE = 32
READING = ('tile', 'bands', 'scaling')
Scaling = tuple[float, float]
MAX_ZOOM = 32


@dataclass(frozen=True)
class ExtraView:
    """A second look at an image, for objects that are too large or too small for the main view.

    The main view is the image as `Input.tile` and `Input.resize` show it.

    Attributes:
        zoom: Its scale, relative to the main view's. A coarser view has under 1, a finer over 1.
        tile: The side of the tiles that the zoomed image is cut into, in the network's pixels.
        limit: In the main view's pixels. A coarser view answers for objects whose longer side is
            over this, and a finer one for those whose shorter side is under it.

    Raises:
        UserError: A value makes no sense.
    """

    zoom: float
    tile: int
    limit: float

    def __post_init__(self) -> None:
        has_tile = isinstance(self.tile, int) and MIN_TILE <= self.tile <= MAX_SIDE
        if not (has_tile and 0 < self.zoom <= MAX_ZOOM and self.limit > 0):
            raise UserError(
                f'A view needs a zoom over 0 and up to {MAX_ZOOM}, a tile of {MIN_TILE} to '
                f'{MAX_SIDE} pixels and a limit over 0, not {asdict(self)}.'
            )

    @property
    def is_finer(self) -> bool:
        return self.zoom > 1

    def answers_for(self, sizes: np.ndarray) -> np.ndarray:
        """(N,) bool, for objects of these (N, 2) widths and heights in the main view."""
        if self.is_finer:
            return sizes.min(axis=1) < self.limit
        return sizes.max(axis=1) > self.limit

    def describe(self) -> str:
        """Such as 'at 0.5 times that scale, for objects over 360 px'."""
        side = 'under' if self.is_finer else 'over'
        return f'at {self.zoom:.3g} times that scale, for objects {side} {self.limit:.0f} px'


@dataclass(frozen=True)
class Input:
    """What every use of a model has to do to an image, as its training did.

    Attributes:
        tile: The side of the square windows that an image is seen through, in pixels.
        bands: The bands that are red, green and blue, or the one that is grey, counted from 1.
        scaling: The values of a 16-bit or float image that become black and white.
        resize: How an image, or each tile, is then resized and padded. None keeps its size.
        size: The longer side, where it was chosen in place of the config's, as by `--image-size`.
        views: The extra views, which may be given as dicts. A tile leaves out any finer one, as
            tiles show every pixel already.

    Raises:
        UserError: A value makes no sense.
    """

    tile: int | None = None
    bands: tuple[int, ...] | None = None
    scaling: Scaling | None = None
    resize: ResizeRule | None = None
    size: int | None = None
    views: tuple[ExtraView, ...] = ()

    def __post_init__(self) -> None:
        if self.tile is not None:
            if not isinstance(self.tile, Integral) or self.tile < MIN_TILE:
                raise UserError(f'A tile must be at least {MIN_TILE} pixels, not {self.tile!r}.')
            object.__setattr__(self, 'tile', int(self.tile))
        if self.bands is not None:
            object.__setattr__(self, 'bands', parse_bands(self.bands))
        if self.scaling is not None:
            object.__setattr__(self, 'scaling', _checked_scaling(self.scaling))
        views = _parsed_views(self.views)
        if self.tile:
            views = tuple(view for view in views if not view.is_finer)
        object.__setattr__(self, 'views', views)

    def given(self, names: tuple[str, ...] = (*READING, 'size', 'views')) -> dict[str, Any]:
        """Those of these fields that are set, as plain data."""
        values = {name: getattr(self, name) for name in names}
        if 'views' in values:
            values['views'] = [asdict(view) for view in self.views] or None
        return {name: value for name, value in values.items() if value is not None}

    def main_factor(self, width: int, height: int) -> float:
        """What the main view multiplies the lengths in an image of this size by."""
        if self.resize is None:
            return 1.0
        if self.tile:
            return min(self.resize.factors(min(width, self.tile), min(height, self.tile)))
        return min(self.resize.factors(width, height))

    def changed(self, **options: Any) -> 'Input':
        """This, with the options that are not None in place of its own."""
        return replace(self, **{key: value for key, value in options.items() if value is not None})

    def describe(self) -> str:
        """How images are read, in a sentence or two."""
        how = f'by tiles of {self.tile} px' if self.tile else 'whole'
        bands = f', from --bands {",".join(map(str, self.bands))}' if self.bands else ''
        text = f'Images are read {how}{bands}.'
        if self.scaling:
            low, high = self.scaling
            text += f' 16-bit and float values are scaled from {low:g} (black) to {high:g} (white).'
        for view in self.views:
            text += f' They are also seen {view.describe()}.'
        return text


def parse_bands(given: Any) -> tuple[int, ...]:
    """(3, 2, 1) from '3,2,1' or from a list. Raises UserError unless they are 1 or 3 bands."""
    parts = given if isinstance(given, list | tuple) else str(given).replace(',', ' ').split()
    if len(parts) not in (1, 3) or not all(str(band).isdecimal() and int(band) for band in parts):
        raise UserError(
            '--bands takes the bands for red, green and blue, such as 3,2,1, or one band for '
            f'grey. The first band is 1. {given!r} is not of that form.'
        )
    return tuple(map(int, parts))


def _parsed_views(given: Any) -> tuple[ExtraView, ...]:
    try:
        return tuple(view if isinstance(view, ExtraView) else ExtraView(**view) for view in given)
    except TypeError as error:
        raise UserError(f'{given!r} is not a list of views: {error}') from None


def _checked_scaling(given: Any) -> Scaling:
    try:
        low, high = map(float, given)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise UserError(f'A scaling is a low value and a higher one, not {given!r}.')
    return low, high
