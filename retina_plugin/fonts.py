"""Writing a class's name in a picture: in which font, and how much of it."""

import functools
from importlib import metadata
from pathlib import Path

# Matplotlib takes a while to import, and a name in plain ASCII needs only its font file.
_MATPLOTLIB_FONTS = str(metadata.distribution('matplotlib').locate_file('matplotlib/mpl-data'))
DEFAULT_FONT = str(Path(_MATPLOTLIB_FONTS, 'fonts', 'ttf', 'DejaVuSans.ttf'))
_NAME_LENGTH = 32


def shortened(name: str) -> str:
    """The name on one line. A long one loses its middle, since such names differ at the ends."""
    name = ' '.join(name.split())
    half = _NAME_LENGTH // 2
    return name if len(name) <= _NAME_LENGTH else f'{name[: half - 1]}…{name[-half:]}'


def covers(font: str, text: str) -> bool:
    """Whether the font file has a glyph for every character of `text`."""
    from matplotlib import font_manager

    face = font_manager.get_font(font)
    return all(face.get_char_index(ord(char)) for char in text if char.isprintable())


@functools.cache
def font_for(text: str) -> str | None:
    """DejaVu Sans if it covers `text`, else an installed font that does, else None."""
    if text.isascii() or covers(DEFAULT_FONT, text):
        return DEFAULT_FONT
    from matplotlib import font_manager

    # Regular weights first. Matplotlib's own other fonts are for mathematics and placeholders.
    entries = sorted(
        (entry.style != 'normal', entry.weight != 400, entry.fname)
        for entry in font_manager.fontManager.ttflist
        if not entry.fname.startswith(_MATPLOTLIB_FONTS) and Path(entry.fname).is_file()
    )
    return next((font for *_, font in entries if covers(font, text)), None)
