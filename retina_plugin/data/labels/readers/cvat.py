"""CVAT's own XML, as "CVAT for images 1.1" exports a job, a task or a project."""

from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element

from retina_plugin import limits
from retina_plugin.data.labels.drafts import Box, Draft, around_points, around_turned
from retina_plugin.data.labels.finder import ImageFinder
from retina_plugin.data.labels.layout import Source, is_image, split_named, with_namesakes
from retina_plugin.data.labels.readers.shapes import Shape, add_shapes, around_ellipse
from retina_plugin.data.labels.readers.signs import showing
from retina_plugin.data.labels.records import Kind
from retina_plugin.data.labels.text import MODEL_LABELLED, parse_number, read_xml, tidy_name
from retina_plugin.errors import UserError
from retina_plugin.progress import progress

DESCRIPTION = "CVAT's annotations.xml"
SUFFIXES = ('.xml',)

_BOXLESS = ('tag', 'points', 'polyline', 'skeleton', 'cuboid')
_KINDS = {'iscrowd': Kind.CROWD, 'is_crowd': Kind.CROWD, 'difficult': Kind.DIFFICULT}


def originals(source: Source) -> list[Path]:
    found = showing(source, SUFFIXES, rb'\A[^<]*(<[?!][^<]*)*<annotations[\s>]')
    return found and with_namesakes(found, source.files(*SUFFIXES))


def read(source: Source, files: list[Path]) -> dict[str, Draft]:
    drafts: dict[str, Draft] = {}
    for whole, file in source.one_file_a_split(files).items():
        root = _parse(file)
        source.model_labelled |= root.findtext(f'meta/{MODEL_LABELLED}') == 'true'
        unread: set[str] = set()
        for split, images in _by_split(root, whole, len(files) == 1).items():
            draft = drafts[split] = Draft(source, split, 'shape', _classes(root))
            _add_images(draft, file, images, unread)
        source.note_unread_fields(f'Tags and attributes in {file}', unread)
    return drafts


def _parse(file: Path) -> Element:
    root = read_xml(file, limits.MAX_DATA_SET_FILE)
    if root.tag != 'annotations':
        raise UserError(f"{file} is not CVAT's XML: its root is <{root.tag}>.")
    if root.find('track') is not None or root.find('image') is None:
        what = 'lists no images' if root.find('track') is None else 'holds the tracks of a video'
        raise UserError(
            f'{file} {what}. In CVAT, export the same task as "CVAT for images 1.1" with "Save '
            'images" on, which gives every frame with its boxes.'
        )
    return root


def _classes(root: Element) -> list[str] | None:
    """The labels that can have a box, in the project's order."""
    labels = root.iterfind('meta/*/labels/label')
    boxed = (one for one in labels if one.findtext('type') not in _BOXLESS)
    return list(filter(None, (tidy_name(one.findtext('name', '')) for one in boxed))) or None


def _by_split(root: Element, whole: str, stands_alone: bool) -> dict[str, list[Element]]:
    """A project's subsets give the splits. Beside one that names a split, others are trained on."""
    images = root.findall('image')
    named = [stands_alone and split_named(one.get('subset', '')) for one in images]
    splits, rest = defaultdict(list), 'train' if any(named) else whole
    for image, split in zip(images, named):
        splits[split or rest].append(image)
    return splits


def _add_images(draft: Draft, file: Path, images: list[Element], unread: set[str]) -> None:
    names = []
    for image in images:
        if not (name := image.get('name')):
            raise UserError(f'{file}: the <image> with the id {image.get("id")} has no name.')
        # A project's export has a folder for each subset.
        names.append(f'{subset}/{name}' if (subset := image.get('subset')) else name)
    finder = ImageFinder(draft.source, file, draft.split, names)
    for image, name in zip(progress(f'Reading {file.name}', images), names):
        size = _numbers(image, 'width height', f'{file}, image {name}', default='0')
        # The frames of a video are named with no extension.
        path = finder.search(name, any_suffix=not is_image(name)) or finder.find(name)
        unread.update(one.get('label', '') for one in image.iterfind('tag'))
        drawn = enumerate((one for one in image if one.tag != 'tag'), 1)
        shapes = (_shape(one, file, f'{number} of {name}', unread) for number, one in drawn)
        add_shapes(draft, draft.add_image(path, str(file), size[0], size[1]), file, shapes)


def _shape(drawn: Element, file: Path, place: str, unread: set[str]) -> Shape:
    where, kind = f'{file}, shape {place}', Kind.OBJECT
    for attribute in drawn.iterfind('attribute'):
        name, value = attribute.get('name', ''), (attribute.text or '').strip().lower()
        if name.lower() in _KINDS and value in ('true', '1'):
            kind = _KINDS[name.lower()]
        elif value not in ('', '0', 'false'):
            unread.add(name)
    [degrees] = _numbers(drawn, 'rotation', where, default='0')
    note = 'polygon' if drawn.tag != 'box' else 'rotated_box' if degrees else ''
    group = None if drawn.get('group_id') == '0' else drawn.get('group_id')
    return Shape(place, drawn.get('label'), _box(drawn, degrees, where), note, group, kind)


def _box(drawn: Element, degrees: float, where: str) -> Box | None:
    if drawn.tag == 'box':
        x1, y1, x2, y2 = _numbers(drawn, 'xtl ytl xbr ybr', where)
        return around_turned((x1, y1, x2, y2), degrees) if degrees else (x1, y1, x2, y2)
    if drawn.tag == 'ellipse':
        x, y, across, down = _numbers(drawn, 'cx cy rx ry', where)
        return around_ellipse(x, y, across, down, degrees)
    if drawn.tag == 'mask':
        x, y, width, height = _numbers(drawn, 'left top width height', where)
        return x, y, x + width, y + height
    if drawn.tag == 'polygon':
        points = [point.split(',') for point in drawn.get('points', '').strip('; ').split(';')]
        if any(len(point) != 2 for point in points):
            raise UserError(f'{where}: expected points such as "1.5,2;30,2;30,40".')
        return around_points([parse_number(one, where) for point in points for one in point])
    return None


def _numbers(element: Element, keys: str, where: str, default: str = '') -> list[float]:
    return [parse_number(element.get(key) or default, f'{where}, {key}') for key in keys.split()]
