"""Label Studio's exports, JSON and JSON-MIN. Only what a person has submitted is a label."""

import base64
import math
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from retina_plugin.data.labels.drafts import Box, Draft, around_points
from retina_plugin.data.labels.finder import ImageFinder
from retina_plugin.data.labels.layout import Source, is_image, with_namesakes
from retina_plugin.data.labels.readers.label_studio_tasks import Annotation, Task, read_tasks
from retina_plugin.data.labels.readers.shapes import ONE_CLASS, Shape, add_shapes, around_ellipse
from retina_plugin.data.labels.readers.signs import showing
from retina_plugin.data.labels.text import json_number
from retina_plugin.data.labels.uploads import as_uploaded
from retina_plugin.errors import UserError
from retina_plugin.progress import progress

DESCRIPTION = "Label Studio's JSON"
SUFFIXES = ('.json',)

_SIGN = rb'(?s)\A[^\[{]{0,99}\[.*"(data"\s*:\s*\{|(annotation_id|completed_by|original_width)")'
_UPLOAD = re.compile(r'(?:^|/)upload/\d+/(?:[0-9a-f]{8}-)?([^/]+)$')


def originals(source: Source) -> list[Path]:
    found = showing(source, SUFFIXES, _SIGN)
    return found and with_namesakes(found, source.files(*SUFFIXES))


def read(source: Source, files: list[Path]) -> dict[str, Draft]:
    splits = source.one_file_a_split(files)
    return {split: _read_file(source, file, split) for split, file in splits.items()}


def _read_file(source: Source, file: Path, split: str) -> Draft:
    draft = Draft(source, split, 'task')
    draft.relative = True
    tasks, ours = read_tasks(file)
    source.model_labelled |= ours
    by_image: dict[str, list[Annotation]] = defaultdict(list)
    for task in tasks:
        by_image[_address(file, task)] += task.annotations
    waiting = [address for address, annotations in by_image.items() if not annotations]
    if len(waiting) == len(by_image):
        raise UserError(
            f'Nobody has submitted an annotation for any of the {len(tasks):,} tasks in {file}. '
            'Predictions and drafts are not labels: submit them in Label Studio, and export again.'
        )
    examples = (f'{address} in {file}' for address in waiting)
    source.findings.add_many('unlabelled_task', split, len(waiting), examples)
    names = _file_names(source, file, split, [one for one in by_image if by_image[one]])
    finder = ImageFinder(source, file, split, list(names.values()))
    chosen = {address: max(by_image[address][::-1], key=lambda one: one.rank) for address in names}
    has_classes = any(region.names for one in chosen.values() for region in one.regions)
    for address, annotation in progress(f'Reading {file.name}', chosen.items()):
        if (count := len(by_image[address])) > 1:
            draft.note('rival_annotations', f'{file}, task {annotation.task}: one of {count}')
        size, shapes = _shapes(file, annotation, None if has_classes else ONE_CLASS)
        row = draft.add_image(finder.find(names[address]), str(file), *size)
        add_shapes(draft, row, file, shapes)
    return draft


def _address(file: Path, task: Task) -> str:
    """The path of the task's image. Nothing is fetched from its URL."""
    paths = {key: _path_in(one) for key, one in task.data.items() if isinstance(one, str)}
    images = {key: path for key, path in paths.items() if is_image(path)}
    targets = {region.target for one in task.annotations for region in one.regions} - {None}
    if len(images) > 1 or not images:
        images = {key: path for key, path in paths.items() if key in (targets or {'image'})}
    if len(images) != 1 or len(targets) > 1:
        raise UserError(
            f'{file}, task {task.id}: expected one image, but its data is {str(task.data)[:200]}. '
            'Only tasks with one image each are read, so cut a video into frames first.'
        )
    return images.popitem()[1]


def _path_in(text: str) -> str:
    if not re.match(r'\w+://|/(data|storage-data|tasks)/', text):
        return text
    try:
        url = urlsplit(text)
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        if 'fileuri' in query:  # A file in cloud storage, served through Label Studio.
            return base64.urlsafe_b64decode(query['fileuri']).decode().partition('://')[2]
    except ValueError:
        return text
    return query.get('d') or query.get('filepath') or unquote(url.path)


def _file_names(source: Source, file: Path, split: str, addresses: list[str]) -> dict[str, str]:
    """What each image is called here: an upload has Label Studio's name for it, or its first one.

    Raises:
        UserError: Two uploads were made from files of one name, and only one of those is here.
    """
    if not any(map(_UPLOAD.search, addresses)):
        return dict(zip(addresses, addresses))
    folders = filter(os.path.isdir, ImageFinder(source, file, split).folders)
    here = {name for at in folders if os.access(at, os.R_OK) for name in os.listdir(at)}
    renamed = defaultdict(list)
    for name in here:
        renamed[as_uploaded(name)].append(name)
    names: dict[str, str] = {}
    owners: dict[str, str] = {}
    for address in addresses:
        name = address
        if upload := _UPLOAD.search(address):
            name = posixpath.basename(address)
            if name not in here:
                name = renamed[upload[1]][0] if len(renamed[upload[1]]) == 1 else upload[1]
        if owners.setdefault(name, address) != address:
            raise UserError(
                f'{file}: {owners[name]} and {address} were both uploaded as {name}. Give --images '
                "the project's folder below media/upload in Label Studio's data, which has each."
            )
        names[address] = name
    return names


def _shapes(
    file: Path, annotation: Annotation, unnamed: str | None
) -> tuple[tuple[float, float], list[Shape]]:
    """The image's size, or zeros, and its shapes in shares of that."""
    size, shapes = (0.0, 0.0), []
    for number, region in enumerate(annotation.regions, 1):
        place = f'{annotation.task}, region {number}'
        try:
            size = json_number(region.size[0] or 0), json_number(region.size[1] or 0)
            box, note = _box(region.value, size)
        except (ArithmeticError, LookupError, TypeError, ValueError):
            raise UserError(
                f"{file}, task {place}: expected numbers for the shape, and the image's "
                f'original_width and original_height if it is turned, in {str(region.value)[:200]}.'
            ) from None
        shapes += [Shape(place, name, box, note) for name in region.names or [unnamed]]
    return size, shapes


def _box(value: dict, size: tuple[float, float]) -> tuple[Box | None, str]:
    """From percentages. A turn is in pixels, so it depends on the image's shape."""
    degrees = json_number(value.get('rotation') or 0)
    aspect = size[0] / size[1] if degrees else 1

    def shares(*keys: str) -> Iterator[float]:
        return (json_number(value[key]) / 100 for key in keys)

    if 'points' in value:
        numbers = [json_number(one) / 100 for x, y in value['points'] for one in (x, y)]
        return around_points(numbers), 'polygon'
    if 'radiusX' in value:
        x, y, across, down = shares('x', 'y', 'radiusX', 'radiusY')
        x1, y1, x2, y2 = around_ellipse(x * aspect, y, across * aspect, down, degrees)
        return (x1 / aspect, y1, x2 / aspect, y2), 'polygon'
    if 'height' not in value:  # A key point or a brush.
        return None, ''
    x, y, width, height = shares('x', 'y', 'width', 'height')
    if not degrees:
        return (x, y, x + width, y + height), ''
    # It turns clockwise about its top left corner.
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    xs = [x + a * cos - b * sin / aspect for a in (0, width) for b in (0, height)]
    ys = [y + a * sin * aspect + b * cos for a in (0, width) for b in (0, height)]
    return (min(xs), min(ys), max(xs), max(ys)), 'rotated_box'
