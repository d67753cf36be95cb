"""A model's input: how an image file becomes the pixels that the network is given."""

import math
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from retina_plugin.errors import UserError
from retina_plugin.runtime.images.resizing import ResizeRule

MIN_TILE = 32
READING = ('tile', 'bands', 'scaling')
Scaling = tuple[float, float]


@dataclass(frozen=True)
class Input:
    """What every use of a model has to do to an image, as its training did.

    Attributes:
        tile: The side of the square windows that an image is seen through, in pixels.
        bands: The bands that are red, green and blue, or the one that is grey, counted from 1.
        scaling: The values of a 16-bit or float image that become black and white.
        resize: How an image, or each tile, is then resized and padded. None keeps its size.
        size: The longer side, where it was chosen in place of the config's, as by `--image-size`.

    Raises:
        UserError: A value makes no sense.
    """

    tile: int | None = None
    bands: tuple[int, ...] | None = None
    scaling: Scaling | None = None
    resize: ResizeRule | None = None
    size: int | None = None

    def __post_init__(self) -> None:
        if self.tile is not None:
            if not isinstance(self.tile, Integral) or self.tile < MIN_TILE:
                raise UserError(f'A tile must be at least {MIN_TILE} pixels, not {self.tile!r}.')
            object.__setattr__(self, 'tile', int(self.tile))
        if self.bands is not None:
            object.__setattr__(self, 'bands', parse_bands(self.bands))
        if self.scaling is not None:
            object.__setattr__(self, 'scaling', _checked_scaling(self.scaling))

    def given(self, names: tuple[str, ...] = (*READING, 'size')) -> dict[str, Any]:
        """Those of these fields that are set, as plain data."""
        return {name: value for name in names if (value := getattr(self, name)) is not None}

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
        return text


def parse_bands(given: Any) -> tuple[int, ...]:
    """(3, 2, 1) from '3,2,1' or from a list. Raises UserError unless they are 1 or 3 bands."""
    parts = given if isinstance(given, list | tuple) else str(given).replace(',', ' ').split()
    if len(parts) not in (1, 3) or not all(str(one).isdecimal() and int(one) for one in parts):
        raise UserError(
            '--bands takes the bands for red, green and blue, such as 3,2,1, or one band for '
            f'grey. The first band is 1. {given!r} is not of that form.'
        )
    return tuple(map(int, parts))


def _checked_scaling(given: Any) -> Scaling:
    try:
        low, high = map(float, given)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise UserError(f'A scaling is a low value and a higher one, not {given!r}.')
    return low, high
