"""An image's values as its file holds them, before bands are chosen and scaled."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from retina_plugin import limits
from retina_plugin.errors import UserError

Size = tuple[int, int]  # Width and height.
Window = tuple[int, int, int, int]  # x1, y1, x2, y2.
Block = tuple[np.ndarray, np.ndarray | None]  # (H, W, C) values, and (H, W) True on no data.


class DamagedImage(UserError):
    """The file gives no whole image. The cause is the error that stood in the way, if any."""


@dataclass(frozen=True)
class Header:
    """What a file says about its pixels."""

    stored: Size
    orientation: int  # EXIF's 1 to 8. From 5 on, width and height swap.
    deep: bool  # Its values are not bytes, so they need a scaling.
    has_frames: bool = False  # It is an animation or has pages, and the rest is of the first.

    @classmethod
    def of(cls, stored: Size, tag: Any, deep: bool, has_frames: bool) -> 'Header':
        """With the orientation that a `tag` gives. A missing or senseless one turns nothing."""
        return cls(stored, int(tag) if tag in range(1, 9) else 1, deep, has_frames)

    def orientation_for(self, declared: Size | None) -> int:
        """The displayed orientation, unless only the stored one fits the declared size."""
        width, height = self.stored
        only_stored_fits = self.orientation >= 5 and width != height and declared == self.stored
        return 1 if only_stored_fits else self.orientation

    def size_for(self, declared: Size | None) -> Size:
        width, height = self.stored
        return (height, width) if self.orientation_for(declared) >= 5 else self.stored


class Samples(Protocol):
    """Values that can be read by window."""

    shape: tuple[int, ...]  # Height, width and bands.
    dtype: np.dtype
    colours: int  # The bands that come before alpha, or all of them.

    def read(self, window: Window) -> Block: ...


class Page(NamedTuple):
    """One frame of an animation or one page of a TIFF, as displayed."""

    samples: Samples | None  # None if it is damaged.
    time: float | None = None  # Seconds since the first. A TIFF's pages have none.


class Decoder(Protocol):
    """An open image file."""

    path: str
    header: Header
    colours: int

    @property
    def shape(self) -> tuple[int, ...]:
        """Height, width and bands, as stored."""

    def check(self) -> None:
        """Raise DamagedImage if it is not whole, without decoding it where the format allows."""

    def samples(self, turn: int) -> Samples:
        """Its values in that EXIF orientation."""

    def pages(self) -> Iterator[Page]:
        """Each frame or page in turn."""

    def held_bytes(self, tile: int, turn: int) -> int:
        """What `samples` keeps decoded, at most, while windows of that side are read."""


class InMemory:
    """`Samples` that are decoded already."""

    def __init__(
        self, values: np.ndarray, no_data: np.ndarray | None = None, colours: int | None = None
    ) -> None:
        self._values = np.atleast_3d(values)
        self._no_data = no_data
        self.shape = self._values.shape
        self.dtype = values.dtype
        self.colours = colours or self.shape[2]

    def read(self, window: Window) -> Block:
        x1, y1, x2, y2 = window
        part = np.s_[y1:y2, x1:x2]
        return self._values[part], None if self._no_data is None else self._no_data[part]

    def turned(self, orientation: int) -> 'InMemory':
        """A view of stored values as an EXIF orientation displays them."""
        no_data = None if self._no_data is None else turned(self._no_data, orientation)
        return InMemory(turned(self._values, orientation), no_data, self.colours)


def turned(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """A view of stored pixels as an EXIF orientation displays them."""
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels


def all_bands_are(values: np.ndarray, value: float) -> np.ndarray:
    """(H, W) for (H, W, C) values. Band by band is far faster than `all` along that axis."""
    if values.dtype.kind in 'iu' and value.is_integer():
        value = int(value)  # Or each band would be converted to floats.
    same = values[..., 0] == value
    for band in range(1, values.shape[2]):
        same &= values[..., band] == value
    return same


def refuse_too_many_pixels(path: str | os.PathLike[str], size: Size, advice: str) -> None:
    """Raise UserError if that much can't be decoded at once."""
    if size[0] * size[1] > limits.MAX_PIXELS:
        raise UserError(
            f'{path} is {size[0]} x {size[1]}, over the limit of {limits.MAX_PIXELS:,} pixels '
            f'that are decoded at once. {advice}'
        )


@contextmanager
def naming_damage(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn a decoder's failure into a DamagedImage. Each decoder has its own ways to fail."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        if 'missing codec' in str(error):
            raise DamagedImage(f'{path} has a compression that GDAL lacks. Use LZW.') from error
        raise DamagedImage(
            f'{path} is truncated or damaged ({error.__cause__ or error}).'
        ) from error
