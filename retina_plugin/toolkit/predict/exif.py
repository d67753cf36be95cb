"""When and where a photo was taken, from its EXIF tags."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from PIL import Image
from PIL.ExifTags import GPS, IFD, Base

from retina_plugin.runtime.images.pictures import open_lazily

# Each tag for a time, with that for its zone, best first. Some trail cameras write only the last.
_TIME_TAGS = (
    (Base.DateTimeOriginal, Base.OffsetTimeOriginal),
    (Base.DateTimeDigitized, Base.OffsetTimeDigitized),
    (Base.DateTime, Base.OffsetTime),
)
_TIME = re.compile(r'(\d{4})\D(\d\d)\D(\d\d)\D(\d\d)\D(\d\d)\D(\d\d)')
_ZONE = re.compile(r'[+-]\d\d:\d\d')
_DECIMALS = 7  # Of a degree: about a centimetre.


class Shot(NamedTuple):
    """Each field is None if the photo doesn't say. They are also the tables' columns.

    Attributes:
        taken_at: The camera's clock in ISO 8601, with its zone if the photo gives one.
        latitude, longitude: Degrees north and east.
    """

    taken_at: str | None = None
    latitude: float | None = None
    longitude: float | None = None


def read_shot(path: str) -> Shot | None:
    """None if the file gives neither a time nor a position, or if its tags are garbled."""
    try:
        with open(path, 'rb') as file:
            exif = _exif_of(open_lazily(file))
            tags = {**exif, **exif.get_ifd(IFD.Exif)}
            gps = exif.get_ifd(IFD.GPSInfo)
    except Exception:  # Pillow has many ways to fail on tags, and the pixels may still be good.
        return None
    shot = Shot(_time(tags), *_position(gps))
    return None if shot == Shot() else shot


def _exif_of(image: Image.Image) -> Image.Exif:
    if image.format == 'PNG' and 'exif' not in image.info:
        return Image.Exif()  # `getexif` would decode the pixels to look behind them.
    return image.getexif()


def _time(tags: Mapping[int, Any]) -> str | None:
    for time_tag, zone_tag in _TIME_TAGS:
        match = _TIME.match(_text(tags.get(time_tag)))
        if match is None:
            continue
        year, month, day, hour, minute, second = map(int, match.groups())
        try:
            time = datetime(year, month, day, hour, minute, second).isoformat()
        except ValueError:  # A clock that was never set gives zeros.
            continue
        zone = _text(tags.get(zone_tag))
        return time + zone if _ZONE.fullmatch(zone) else time
    return None


def _position(gps: Mapping[int, Any]) -> tuple[float, float] | tuple[None, None]:
    try:
        latitude = _degrees(gps[GPS.GPSLatitude], gps[GPS.GPSLatitudeRef], dict(N=1, S=-1))
        longitude = _degrees(gps[GPS.GPSLongitude], gps[GPS.GPSLongitudeRef], dict(E=1, W=-1))
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return None, None
    # With no fix, a camera writes zeros, or 0/0, or marks the position as void.
    has_fix = (latitude, longitude) != (0, 0) and _text(gps.get(GPS.GPSStatus)) != 'V'
    if has_fix and abs(latitude) <= 90 and abs(longitude) <= 180:
        return latitude, longitude
    return None, None


def _degrees(parts: Any, hemisphere: Any, signs: Mapping[str, int]) -> float:
    """From degrees, minutes and seconds, or from degrees alone."""
    parts = parts if isinstance(parts, tuple) else (parts,)
    degrees = sum(abs(float(part)) / 60**place for place, part in enumerate(parts))
    return round(signs[_text(hemisphere)[:1].upper()] * degrees, _DECIMALS)


def _text(value: Any) -> str:
    text = value.decode('latin-1') if isinstance(value, bytes) else str(value or '')
    return text.strip('\0 ')
