"""Pictures of detections."""

import colorsys
import functools
import statistics
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from retina_plugin.errors import UserError
from retina_plugin.fonts import DEFAULT_FONT, covers, font_for, shortened
from retina_plugin.runtime.boxes import Boxes
from retina_plugin.runtime.images.raster import Raster

# Of a picture's longer side.
MIN_SIDE = 768
MAX_SIDE = 4096
_MAX_PHOTO_SIDE = 3000
_CELL = 2  # Pixels a side in the maps of where there is room for a label.
# Bright enough for black text, and unlike one another.
_COLOURS = ('#ff6e9c', '#76ff03', '#00e5ff', '#ffd600', '#ff9100', '#b9a0ff', '#ffffff', '#1de9b6')

Rectangle = tuple[int, int, int, int]


def backdrop(image: Raster, min_side: int = MIN_SIDE, max_side: int = MAX_SIDE) -> Image.Image:
    """An image, enlarged so that labels fit or reduced so that viewers open it."""
    pixels = image.overview(max_side)
    scale = min_side / max(image.size)
    if scale > 1:
        pixels = cv2.resize(pixels, None, None, scale, scale, cv2.INTER_CUBIC)
    return Image.fromarray(pixels)


def photo_side(size: tuple[int, int]) -> int:
    """The longer side at which to draw an image that the model saw whole, and so far smaller.

    At full size, drawing a camera's photo takes longer than decoding it. Halving is quickest.
    """
    side = max(size)
    while side > _MAX_PHOTO_SIDE:
        side //= 2
    return side


class Painter:
    """Draws boxes in a colour for each class, with labels that don't cover one another.

    Args:
        font: A font file to prefer. Otherwise each name gets an installed font that covers it.
        hide_labels: Draw only the boxes, with a key to their colours below.

    Attributes:
        unwritable: The classes that no font covers. They are labelled by number, as `#3`.
    """

    def __init__(
        self, classes: Sequence[str], font: str | None = None, hide_labels: bool = False
    ) -> None:
        self.hide_labels = hide_labels
        try:
            preferred = [bool(font) and covers(str(font), name) for name in classes]
        except (OSError, RuntimeError) as error:
            raise UserError(f'{font} is not a font that can be opened: {error}') from error
        fonts = [font if fits else font_for(name) for name, fits in zip(classes, preferred)]
        self.unwritable = [name for name, file in zip(classes, fonts) if file is None]
        self._fonts = [file or DEFAULT_FONT for file in fonts]
        self._names = [
            shortened(name) if file else f'#{label}'
            for label, (name, file) in enumerate(zip(classes, fonts))
        ]

    def draw(
        self,
        picture: Image.Image,
        found: Boxes,
        size: tuple[int, int],
        in_video: bool = False,
        ids: np.ndarray | None = None,
    ) -> Image.Image:
        """Draw on the `backdrop` of an image whose width and height were `size`.

        A label with no room is left out, lowest scores first, and a key is then added below.
        `in_video`, the picture and its text keep their size, so there is no key.
        A box's number in `ids` is written if it is above 0, also when labels are hidden.
        """
        boxes = (found.boxes * np.tile(np.divide(picture.size, size), 2)).round().astype(int)
        side = max(picture.size)
        # Text grows with the picture, but not beyond the objects that it names.
        shorter_sides = (boxes[:, 2:] - boxes[:, :2]).min(axis=1).tolist()
        typical = statistics.median(shorter_sides) if shorter_sides else 0
        points = int(max(13, side / 80 if in_video else min(side / 54, typical / 6)))
        stroke = max(2, round(points / 7))
        pen = ImageDraw.Draw(picture)
        # Each object weighs 1, so a label hides a corner of a large one before a small one.
        weight = np.zeros((picture.height // _CELL + 1, picture.width // _CELL + 1), np.float32)
        for box, label in zip(boxes[::-1].tolist(), found.labels[::-1].tolist()):
            rim = np.add(box, [-1, -1, 1, 1]).tolist()  # Keeps a light box clear of a light image.
            pen.rectangle(rim, outline='#202020', width=stroke + 2)
            pen.rectangle(box, outline=_colour(label), width=stroke)
            cells = weight[_cells(box)]
            cells += 1 / max(cells.size, 1)
        taken, complete = np.zeros(weight.shape, bool), not (self.hide_labels and len(found))
        numbers = [0] * len(found) if ids is None else ids.tolist()
        rows = zip(boxes.tolist(), found.scores.tolist(), found.labels.tolist(), numbers)
        for box, score, label, number in rows:
            words = [str(number)] if number > 0 else []
            if not self.hide_labels:
                words.append(f'{self._names[label]} {score:.2f}')
            if not words:
                continue
            text, font = ': '.join(words), _font(self._fonts[label], points)
            places = _places(box, _tag_size(text, font), picture.size)
            if places := [place for place in places if not taken[_cells(place)].any()]:
                place = min(places, key=lambda place: round(weight[_cells(place)].sum(), 1))
                taken[_cells(place)] = True
                _tag(pen, place, text, font, label)
            else:
                complete = False
        if complete or in_video:
            return picture
        return self._with_key(picture, found, max(14, side // 54))

    def _with_key(self, picture: Image.Image, found: Boxes, points: int) -> Image.Image:
        gap = points // 2
        x, y, tags = gap, picture.height + gap, []
        for label, count in zip(*np.unique(found.labels, return_counts=True)):
            text, font = f'{self._names[label]} ({count})', _font(self._fonts[label], points)
            width, height = _tag_size(text, font)
            if x > gap and x + width > picture.width:
                x, y = gap, y + height + gap
            tags.append(((x, y, x + width, y + height), text, font, int(label)))
            x += width + gap
        framed = Image.new('RGB', (picture.width, y + height + gap), '#202020')
        framed.paste(picture)
        for tag in tags:
            _tag(ImageDraw.Draw(framed), *tag)
        return framed


@functools.lru_cache(maxsize=64)
def _font(file: str, points: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, points)


def _colour(label: int) -> str:
    if label < len(_COLOURS):
        return _COLOURS[label]
    # Steps of the golden ratio keep any run of hues apart.
    parts = colorsys.hsv_to_rgb(label * 0.618034 % 1, 0.35 + 0.15 * (label % 3), 1)
    return '#' + bytes(round(255 * part) for part in parts).hex()


def _tag_size(text: str, font: ImageFont.FreeTypeFont) -> tuple[int, int]:
    return round(font.getlength(text) + font.size / 2), round(font.size * 1.3)


def _tag(
    pen: ImageDraw.ImageDraw, place: Rectangle, text: str, font: ImageFont.FreeTypeFont, label: int
) -> None:
    x1, y1, x2, y2 = place
    pen.rectangle((x1, y1, x2 - 1, y2 - 1), fill=_colour(label))
    pen.text(((x1 + x2) / 2, (y1 + y2) / 2), text, fill='black', font=font, anchor='mm')


def _places(box: list[int], tag: tuple[int, int], picture: tuple[int, int]) -> list[Rectangle]:
    """Where a label can touch its box and stay in the picture: outside first, then inside."""
    (x1, y1, x2, y2), (width, height) = box, tag
    lefts = [max(0, min(x, picture[0] - width)) for x in (x1, x2 + 1 - width)]
    tops = [y for y in (y1 - height, y2 + 1, y1, y2 - height) if 0 <= y <= picture[1] - height]
    return [(x, y, x + width, y + height) for y in tops for x in lefts]


def _cells(rectangle: Sequence[int]) -> tuple[slice, slice]:
    x1, y1, x2, y2 = (max(value, 0) // _CELL for value in rectangle)
    return slice(y1, y2), slice(x1, x2)
