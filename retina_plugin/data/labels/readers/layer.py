"""A layer of polygons, in whatever file: finding its images, and each polygon's box on them."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from retina_plugin.data.labels.drafts import Draft
from retina_plugin.data.labels.finder import ImageFinder
from retina_plugin.data.labels.layout import Source, is_image
from retina_plugin.data.labels.readers.shapes import ONE_CLASS
from retina_plugin.data.labels.text import tidy_name
from retina_plugin.errors import UserError
from retina_plugin.runtime.images.decoders import open_file
from retina_plugin.runtime.images.georeference import NotOnAMap, read_georeference

PIXELS = 'pixels'  # In place of a coordinate system.

_CLASS_FIELDS = ('class', 'class_name', 'classname', 'label', 'category', 'category_name')
_IMAGE_FIELDS = ('file_name', 'image_path')
ALSO_IN = 'also_in'  # The other images in which `retina predict` found the same object.
_ROW_NUMBERS = {'id', 'fid', 'ogc_fid'}


@dataclass(frozen=True)
class Features:
    """What a file holds.

    Attributes:
        geometries, properties: Of each feature, as in GeoJSON.
        crs: The coordinate system that the file gives, or PIXELS.
        usual_crs: The longitude and latitude that its format means if it gives none.
        images: Where `retina predict` found the image of each name.
    """

    geometries: list
    properties: list[dict]
    crs: str | None
    usual_crs: str | None = None
    images: dict = field(default_factory=dict)


def read_layers(
    source: Source, files: list[Path], read: Callable[[Path], Features]
) -> dict[str, Draft]:
    """A draft of each split, from what `read` finds in each file."""
    drafts = {}
    for split, layers in source.by_split(files).items():
        drafts[split] = Draft(source, split, 'feature')
        for file in layers:
            _Layer(source, file, split, read(file)).add_to(drafts[split])
    return drafts


class _Layer:
    """One file's features, each of which is one object however many parts it has."""

    def __init__(self, source: Source, file: Path, split: str, features: Features) -> None:
        self.source, self.file, self.split = source, file, split
        source.handled.add(str(file))
        self.features, self.properties = features, features.properties
        self.outlines = [self._points(one, n) for n, one in enumerate(features.geometries, 1)]
        in_degrees = not any((np.abs(points) > (360, 90)).any() for points in self.outlines)
        self.crs = features.crs or (features.usual_crs if in_degrees else None)
        # No object is a degree wide, or less than a pixel.
        wide = any(np.ptp(points, axis=0).min() >= 1 for points in self.outlines if len(points))
        self.may_be_pixels = not features.crs and (wide or not self.outlines)
        self.named = [next(filter(None, map(p.get, _IMAGE_FIELDS)), '') for p in self.properties]
        self.named = [str(name) for name in self.named]
        lists = (one.get(ALSO_IN) for one in self.properties)
        self.also = [list(map(str, one)) if isinstance(one, list) else [] for one in lists]

    def add_to(self, draft: Draft) -> None:
        field = self._class_field()
        placed: dict[int, str] = {}  # The image that holds each feature's centre.
        seen: set[int] = set()
        drawn = [at for at, points in enumerate(self.outlines) if len(points)]
        by_name: dict[str, list[int]] = {'': []}
        for at in drawn:
            for name in {self.named[at], *self.also[at]}:
                by_name.setdefault(name, []).append(at)
        for path, (names, listed) in self._images().items():
            own = [at for name in names for at in by_name.get(name, ())]
            if not os.path.isfile(path):  # It is reported with the other missing images.
                draft.add_image(path, str(self.file))
                draft.dropped += len(own)
                seen.update(own)
                continue
            boxes, size = self._pixels(path, own + by_name[''])
            boxes = {at: box for at, box in boxes.items() if _overlaps(box, size)}
            if not (boxes or listed):
                self.source.leave_out([path], f'has no polygon of {self.file}', 'unlabelled_image')
                continue
            self.source.claim(f'{path} in {self.split}', str(self.file))
            row = draft.add_image(path, str(self.file), *size)
            for at, box in boxes.items():
                centre = [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2]
                unnamed = not self.named[at]
                if unnamed and _overlaps(centre * 2, size) and placed.setdefault(at, path) != path:
                    raise UserError(
                        f'{self._where(at)} lies on both {placed[at]} and {path}. Give the layer '
                        "its image's name, or name a folder of only that image with --images."
                    )
                draft.add_box(row, draft.label(self._class(at, field)), box, at + 1)
            seen.update(boxes)
        if drawn and not seen:
            raise UserError(
                f'No polygon of {self.file}, read in {self.crs or PIXELS}, lies on its image. '
                "Check the coordinate system of both, or name the image's folder with --images."
            )
        self.source.findings.add_many('polygon', self.split, len(seen), [str(self.file)])
        for at in sorted(set(range(len(self.outlines))) - seen):
            kind = 'outside_box' if len(self.outlines[at]) else 'boxless_object'
            draft.drop(kind, self._where(at))

    def _where(self, at: int) -> str:
        return f'{self.file}, feature {at + 1}'

    def _points(self, geometry: Any, number: int) -> np.ndarray:
        """(N, 2) points of the outer rings. Points and lines have none."""
        try:
            points = [point[:2] for ring in _rings(geometry) for point in ring]
            array = np.array(points, float).reshape(len(points), 2)
            if np.isfinite(array).all():
                return array
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
            pass
        raise UserError(f'{self.file}, feature {number}: its polygon is not rings of x, y numbers.')

    def _class_field(self) -> str | None:
        """The property that holds the class, or None if there is only one class."""
        present = list(dict.fromkeys(key for one in self.properties for key in one))
        read = (*_ROW_NUMBERS, *_IMAGE_FIELDS, ALSO_IN)
        others = [key for key in present if key.lower() not in read]
        asked = self.source.options.class_field
        folded = {key.lower(): key for key in present}
        wanted = [asked.lower()] if asked else _CLASS_FIELDS
        field = asked if asked in present else next(filter(None, map(folded.get, wanted)), None)
        if not field and wanted != ['none'] and (others or (asked and self.properties)):
            raise UserError(
                f'{self.file} has no property called {" or ".join([wanted[0], *wanted[3:5]])}. It '
                f'has: {", ".join(present[:30])}. Name the one with the class with --class-field, '
                'or give --class-field none if there is only one class.'
            )
        self.source.note_unread_fields(f'Properties of {self.file}', set(others) - {field})
        return field

    def _class(self, at: int, field: str | None) -> str:
        value = self.properties[at].get(field) if field else ONE_CLASS
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        if value is None or isinstance(value, list | dict) or not tidy_name(value):
            raise UserError(f'{self._where(at)} has no class in "{field}". Fill it in.')
        return tidy_name(value)

    def _images(self) -> dict[str, tuple[list[str], bool]]:
        """By path: the names that features call it, and whether it counts even with no polygon."""
        source, file = self.source, self.file
        known = self.features.images
        if names := list(dict.fromkeys([*known, *filter(None, self.named), *chain(*self.also)])):
            moved = source.images and not source.images_optional
            kept = {n: str(p) for n, p in known.items() if not moved and os.path.isfile(str(p))}
            finder = ImageFinder(source, file, self.split, [n for n in names if n not in kept])
            images: dict[str, tuple[list[str], bool]] = {}
            for name in names:
                images.setdefault(kept.get(name) or finder.find(name), ([], True))[0].append(name)
            if not any(map(os.path.isfile, images)):
                raise UserError(
                    f'{file} is a layer over {names[0]}, which was not found. '
                    'Name its folder with --images.'
                )
            return images
        own = [file.stem] if is_image(file.stem) else [f'{file.stem}.tif', f'{file.stem}.ome.tif']
        finder = ImageFinder(source, file, self.split, own)
        for name in own:
            if found := finder.search(name, any_suffix=True):
                return {found: ([], True)}
        home = source.images or file.parent
        inside = [at for at in map(Path, finder.folders) if at.is_relative_to(home)]
        for folder in [file.parent, *inside] if source.images_optional else inside:
            pictures = [one for one in sorted(folder.glob('[!.]*')) if is_image(one.name)]
            maps = [one for one in pictures if _may_be_a_map(one)] or pictures[:1]
            if len(pictures) > 1 and self._is_in_pixels(str(maps[0])):
                raise UserError(
                    f'{file} is in pixels, and {folder} has several images. Give the layer its '
                    "image's name."
                )
            if maps:
                return {str(path): ([], False) for path in maps}
        raise UserError(f'There is no image beside {file}. Name its folder with --images.')

    def _is_in_pixels(self, image: str) -> bool:
        """The file says so, or neither it nor the image has a place on a map."""
        if self.may_be_pixels:
            try:
                read_georeference(image)
            except NotOnAMap:
                return True
        return self.crs == PIXELS

    def _pixels(self, path: str, which: list[int]) -> tuple[dict, tuple[int, int]]:
        """The box of each of the features `which` in the image's pixels, and the image's size."""
        outlines = [self.outlines[at] for at in which]
        if self._is_in_pixels(path):
            # A GIS puts an image with no georeference below the x axis, and QuPath above it.
            if self.crs != PIXELS and sum(points[:, 1].mean() for points in outlines) < 0:
                outlines = [points * (1, -1) for points in outlines]
            corners = ([*one.min(axis=0).tolist(), *one.max(axis=0).tolist()] for one in outlines)
            with open_file(path) as image:
                return dict(zip(which, corners)), image.header.size_for(None)
        place = read_georeference(path)
        size = place.width, place.height
        if not which:
            return {}, size
        if not self.crs:
            raise UserError(
                f'{self.file} names no coordinate system, though {path} is on a map. Export it '
                'again in EPSG:4326, or in another that has an EPSG code.'
            )
        boxes = place.boxes_around(outlines, self.crs)
        # Degrees are written with too few digits to tell thousandths of a pixel.
        return dict(zip(which, (boxes.round(2) + 0.0).tolist())), size


def _rings(geometry: Any) -> Iterator[list]:
    """Outer rings. A hole can't change the box around them."""
    kind = geometry and geometry['type']
    if kind == 'GeometryCollection':
        for part in geometry['geometries']:
            yield from _rings(part)
    elif kind in ('Polygon', 'MultiPolygon'):
        parts = geometry['coordinates']
        yield from (rings[0] for rings in ([parts] if kind == 'Polygon' else parts) if rings)


def _overlaps(box: list[float], size: tuple[int, int]) -> bool:
    return box[0] < size[0] and box[1] < size[1] and box[2] > 0 and box[3] > 0


def _may_be_a_map(image: Path) -> bool:
    """A TIFF or JPEG 2000, or a picture with the file in which GDAL keeps its coordinate system."""
    sidecar = image.with_name(f'{image.name}.aux.xml')
    return image.suffix.lower() in ('.tif', '.tiff', '.jp2') or os.path.exists(sidecar)
