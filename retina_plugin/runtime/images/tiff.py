"""Reading a TIFF by window. tifffile reads the tags that GDAL hides, and GDAL the pixels."""

import itertools
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
import tifffile
from rasterio.enums import ColorInterp, MaskFlags
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from retina_plugin import limits
from retina_plugin.errors import UserError
from retina_plugin.runtime.images.gdal import open_pixels
from retina_plugin.runtime.images.values import (
    Block,
    DamagedImage,
    Header,
    InMemory,
    Page,
    Samples,
    Window,
    all_bands_are,
    naming_damage,
    refuse_too_many_pixels,
)

MAX_PIXELS = 100 * limits.MAX_PIXELS
_DECODED_TO_CHECK = 25_000_000  # Pixels. A larger file has only its length checked.
_STRIPE = 1024  # Rows that are held at once when checking.


class Tiff:
    """A page, or else the first, as `Samples`. It keeps no file open, so processes can share it.

    No data is what GDAL's value or mask marks, and what is wholly transparent.

    Raises:
        DamagedImage: It is cut short or garbled, here or when it is checked or read.
        UserError: It is past a limit on pixels.
    """

    def __init__(self, path: str, page: tifffile.TiffPage | None = None) -> None:
        self.path, has_frames = path, False
        with naming_damage(path), ExitStack() as opened:
            if page is None:
                tags = opened.enter_context(tifffile.TiffFile(path))
                if not tags.pages:
                    raise EOFError('it ends before its first page')
                page, has_frames = tags.pages.first, any(True for _ in _later_pages(tags))
            self._at = page.offset if page.index else None
            self._chunk = _checked_chunk(path, page)
            tag = page.tags.valueof('Orientation')
        self._inverted = page.photometric == PHOTOMETRIC.MINISWHITE
        self._premultiplied = EXTRASAMPLE.ASSOCALPHA in page.extrasamples[-1:]
        with naming_damage(path), open_pixels(path, self._at) as file:
            if file.dtypes[0].startswith('complex'):
                raise DamagedImage(f'{path} holds values that are not integers or real numbers.')
            # GDAL converts CMYK and the like to RGBA, and would turn each strip by itself.
            converted = file.count == 4 and 'SOURCE_COLOR_SPACE' in file.tags(ns='IMAGE_STRUCTURE')
            if converted and tag in range(2, 9):
                raise UserError(f'{path} is not RGB, and has an orientation tag. Save it as RGB.')
            self.dtype, self._palette = np.dtype(file.dtypes[0]), None
            if page.photometric == PHOTOMETRIC.PALETTE:
                self._palette = np.array([*file.colormap(1).values()], np.uint8)[:, :3]
                self.dtype = self._palette.dtype
            bands = file.count + 2 * (self._palette is not None)
            self.shape: tuple[int, ...] = (*file.shape, bands)
            self.colours = bands - (file.colorinterp[-1] == ColorInterp.alpha)
        size = self.shape[1], self.shape[0]
        self.header = Header.of(size, tag, self.dtype != np.uint8, has_frames)
        self._held: tuple[Window, InMemory] | None = None  # The next window often lies in it.

    def check(self, most: int = _DECODED_TO_CHECK) -> None:
        """Raise DamagedImage if its pixels are garbled, unless it has over `most` of them."""
        height, width = self.shape[:2]
        if width * height <= most:
            for top in range(0, height, _STRIPE):
                self.read((0, top, width, min(top + _STRIPE, height)))

    def samples(self, turn: int) -> Samples:
        """Its values in that orientation. They are decoded now unless that is the stored one."""
        if turn == 1:
            return self
        return InMemory(*self.read((0, 0, *self.header.stored)), self.colours).turned(turn)

    def pages(self) -> Iterator[Page]:
        """Each page in turn. Overviews and masks are not pages."""
        with naming_damage(self.path), tifffile.TiffFile(self.path) as tags:
            for page in itertools.chain([tags.pages.first], _later_pages(tags)):
                if page is None:
                    raise EOFError('it ends before its last page')
                try:
                    (one := Tiff(self.path, page)).check(MAX_PIXELS)
                    yield Page(one.samples(one.header.orientation))
                except DamagedImage:
                    yield Page(None)

    def held_bytes(self, tile: int, turn: int) -> int:
        """What `samples` keeps decoded, at most, while windows of that side are read."""
        sides = (
            min(side, (-(-(tile - 1) // chunk) + 1) * chunk) if turn == 1 else side
            for side, chunk in zip(self.header.stored, self._chunk)
        )
        return math.prod(sides) * self.shape[2] * self.dtype.itemsize

    def read(self, window: Window) -> Block:
        low, high = np.reshape(window, (2, 2))
        refuse_too_many_pixels(self.path, (high - low).tolist(), 'Use --tile.')
        held = self._held
        if not held or (low < held[0][:2]).any() or (high > held[0][2:]).any():
            held = self._held = None  # Freed before the next is decoded.
            end = np.minimum(high + -high % self._chunk, self.header.stored)
            whole_chunks = tuple(np.r_[low - low % self._chunk, end].tolist())
            held = self._held = whole_chunks, self._decode(whole_chunks)
        return held[1].read(tuple(np.subtract(window, held[0][:2] * 2)))

    def _decode(self, window: Window) -> InMemory:
        x1, y1, x2, y2 = window
        part = (y1, y2), (x1, x2)
        marks = []
        with naming_damage(self.path), open_pixels(self.path, self._at) as file:
            values = np.empty((y2 - y1, x2 - x1, file.count), file.dtypes[0])
            if values.size:
                file.read(window=part, out=values.transpose(2, 0, 1))
            has_alpha = self.colours < self.shape[2]
            if has_alpha:
                marks.append(values[..., -1] == 0)
            if file.nodata is not None:
                marks.append(all_bands_are(values[..., : file.count - has_alpha], file.nodata))
            if file.mask_flag_enums[0] == [MaskFlags.per_dataset]:
                marks.append(file.read_masks(1, window=part) == 0)
            if not self._at and os.path.isfile(beside := f'{self.path}.msk'):
                with open_pixels(beside) as mask:
                    if mask.shape != file.shape:
                        raise UserError(f'The mask {beside} is not the size of its image.')
                    marks.append(~mask.read(window=part).any(axis=0))
            bits = int(file.get_tag_item('NBITS', 'IMAGE_STRUCTURE', bidx=1) or 8)
        return InMemory(self._shown(values, bits), np.logical_or.reduce(marks) if marks else None)

    def _shown(self, values: np.ndarray, bits: int) -> np.ndarray:
        """Colours from stored values, which GDAL gives as they are."""
        if self._palette is not None:
            values = np.dstack([self._palette[values[..., 0]], values[..., 1:].astype(np.uint8)])
        elif bits < 8:
            values = (values.astype(np.uint16) * 255 // (2**bits - 1)).astype(np.uint8)
        if self._inverted and self.dtype == np.uint8:
            values[..., 0] = 255 - values[..., 0]
        if self._premultiplied:
            opaque = 1 if self.dtype.kind == 'f' else np.iinfo(self.dtype).max
            alpha = np.where(values[..., -1:] > 0, values[..., -1:] / opaque, 1)
            values[..., :-1] = np.minimum(values[..., :-1] / alpha, opaque)
        return values


def _later_pages(tags: tifffile.TiffFile) -> Iterator[tifffile.TiffPage | None]:
    """The pages after the first that are pictures of their own, and None where it is cut short."""
    first = tags.pages.first
    if tags.is_svs:  # A microscope slide, with its levels and a photo of its label.
        return
    for number in itertools.count(1):
        try:
            page = tags.pages.get(number).aspage()
        except IndexError:
            break
        except tifffile.TiffFileError:
            yield None
            return
        scale = page.imagewidth / first.imagewidth
        # Many programs write a tiled image's pyramid without marking its levels as such.
        level = (
            first.is_tiled and scale < 1 and abs(first.imagelength * scale - page.imagelength) < 2
        )
        if not (level or page.is_reduced or page.is_mask or page.photometric == PHOTOMETRIC.MASK):
            yield page
    tags.filehandle.seek(tags.pages.next_page_offset or 0)
    link = tags.filehandle.read(tags.tiff.offsetsize)
    if int.from_bytes(link, 'little' if tags.byteorder == '<' else 'big') >= tags.filehandle.size:
        yield None


def _checked_chunk(path: str, page: tifffile.TiffPage) -> tuple[int, int]:
    """The width and height of the least that can be decoded: a tile, a strip or a plain pixel."""
    width, height = page.imagewidth, page.imagelength
    if not 0 < width * height <= MAX_PIXELS:
        raise UserError(
            f'{path} is {width} x {height}. A TIFF may have from 1 to {MAX_PIXELS:,} pixels.'
        )
    if len(page.dataoffsets) < math.prod(page.chunked):
        raise EOFError('it lists too few strips')
    if max(map(sum, zip(page.dataoffsets, page.databytecounts))) > os.path.getsize(path):
        raise EOFError('it ends before its last strip')
    if page.compression == COMPRESSION.NONE:
        return 1, 1
    chunk = (page.tilewidth, page.tilelength) if page.is_tiled else (width, page.rowsperstrip)
    refuse_too_many_pixels(path, chunk, 'Save it as a tiled TIFF.')
    return chunk
