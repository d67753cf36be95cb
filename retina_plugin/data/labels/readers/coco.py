"""COCO JSON: the official layout, Roboflow's, CVAT's, or a single file."""

import gc
import mmap
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from retina_plugin import limits
from retina_plugin.data.labels.drafts import Draft
from retina_plugin.data.labels.finder import ImageFinder
from retina_plugin.data.labels.layout import Source, first_bytes, with_namesakes
from retina_plugin.data.labels.readers.outlines import box_around
from retina_plugin.data.labels.records import Kind
from retina_plugin.data.labels.text import (
    MODEL_LABELLED,
    json_number,
    parse_flag,
    read_json,
    tidy_name,
)
from retina_plugin.errors import UserError
from retina_plugin.progress import progress

DESCRIPTION = 'COCO JSON files'
SUFFIXES = ('.json',)

# The first four are read, and the rest are the format's own paperwork.
_IMAGE_FIELDS = {'id', 'file_name', 'width', 'height'}
_IMAGE_FIELDS |= {'license', 'coco_url', 'flickr_url', 'date_captured'}
_OTHER_TASKS = ('captions_', 'person_keypoints_', 'panoptic_', 'stuff_', 'image_info_')
_POLYGONS = re.compile(r'"segmentation"\s*:\s*\[\s*\[\s*-?\d[^"}]*\]')


class _NeedsPolygons(Exception):
    """An object has no bbox, so the polygons can't be passed over."""


class _Annotation(NamedTuple):
    """The fields that are used, in a fraction of a dict's memory."""

    id: Any
    image_id: Any
    category_id: Any
    bbox: Any
    score: Any
    iscrowd: Any
    ignore: Any
    area: Any
    attributes: Any  # CVAT's rotation, which is all that is kept of them.
    cvat_mask: bool
    from_outline: bool  # It has no bbox of its own, but a segmentation.


def find(source: Source) -> list[Path]:
    """Files that hold boxes. Exports put others beside them, for captions or whole-image labels."""
    files = [file for file in source.files(*SUFFIXES) if not file.name.startswith(_OTHER_TASKS)]
    return with_namesakes([file for file in files if _is_coco(file) and _has_a_box(file)], files)


def last_resort(source: Source) -> list[Path]:
    return list(filter(_is_coco, source.files(*SUFFIXES)))


def _is_coco(file: Path) -> bool:
    start = first_bytes(file)
    is_list = re.match(
        rb'[^\[{]{0,99}\[\s*\{', start
    )  # Of tasks or images, which have annotations too.
    return not is_list and bool(re.search(rb'"(images|annotations|categories)"\s*:\s*\[', start))


def _has_a_box(file: Path) -> bool:
    limits.refuse_large_file(file, limits.MAX_DATA_SET_FILE)
    with open(file, 'rb') as raw, mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return bool(re.search(rb'"bbox"\s*:\s*(\[\s*[^\s\]]|"[^"])', content))


def read(source: Source, files: list[Path]) -> dict[str, Draft]:
    collecting = gc.isenabled()
    gc.disable()  # It would search millions of new objects for cycles, again and again.
    try:
        splits = source.one_file_a_split(files)
        return {split: _read_file(source, file, split) for split, file in splits.items()}
    finally:
        if collecting:
            gc.enable()


def _read_file(source: Source, file: Path, split: str) -> Draft:
    try:  # Polygons take four fifths of the time to parse COCO.
        content = _parse(source, file, skips_polygons=True)
    except _NeedsPolygons:
        content = _parse(source, file, skips_polygons=False)
    if isinstance(info := content.get('info'), dict) and info.get(MODEL_LABELLED) is True:
        source.model_labelled = True
    draft = Draft(source, split, 'annotation', classes=())
    annotations = content['annotations']
    labels = _add_categories(draft, file, content['categories'], annotations)
    fields = {key for image in content['images'] for key, value in image.items() if value}
    source.note_unread_fields(f'Fields of the images in {file}', fields - _IMAGE_FIELDS)
    rows = _add_images(draft, file, content['images'])
    for position, one in enumerate(progress(f'Reading {file.name}', annotations), 1):
        place = f'number {position}' if one.id is None else one.id
        row, label = rows.get(_key(one.image_id)), labels.get(_key(one.category_id))
        if label is None:
            raise UserError(
                f'{file}, annotation {place}: category_id {one.category_id!r} is not among the '
                f'categories, whose ids are {", ".join(map(str, list(labels)[:20]))}.'
            )
        if row is None or not one.bbox:
            kind = 'orphan_box' if row is None else 'boxless_object'
            draft.drop(kind, f'{file}, annotation {place}, image_id {one.image_id!r}')
            continue
        try:
            x, y, width, height = map(json_number, one.bbox if isinstance(one.bbox, list) else ())
            crowd, ignore = one.iscrowd and _flag(one.iscrowd), one.ignore and _flag(one.ignore)
            score = 1.0 if one.score is None else json_number(one.score)
            area = json_number(one.area or 0)
            degrees = one.attributes and json_number(one.attributes)
        except (TypeError, ValueError, OverflowError):
            raise UserError(
                f'{file}, annotation {place}: expected a bbox of four numbers (x, y, width, '
                'height), numbers for score and area, and 0 or 1 for iscrowd and ignore, but '
                f'found {str(one._asdict())[:300]}.'
            ) from None
        if one.from_outline:
            draft.note('polygon', f'{file}, annotation {place}')
        if crowd and one.cvat_mask:
            draft.note('cvat_mask', f'{file}, annotation {place}')
            crowd = False
        state = Kind.CROWD if crowd else Kind.DIFFICULT if ignore else Kind.OBJECT
        draft.add_box(row, label, (x, y, x + width, y + height), place, score, state, area, degrees)
    return draft


def _parse(source: Source, file: Path, skips_polygons: bool) -> dict[str, list]:
    """The three lists, with annotations shrunk as they are parsed so that masks never pile up."""
    known = {*_Annotation._fields, 'model_score'}  # `predict --coco` notes that for people.
    unread = set[str]()

    def shrink(entry: dict) -> Any:
        if 'category_id' not in entry or 'image_id' not in entry or 'file_name' in entry:
            return entry
        parsed.update()
        if _lacks_a_box(entry):
            if skips_polygons:
                raise _NeedsPolygons
            if box := box_around(entry.get('segmentation')):
                entry.update(bbox=box, from_outline=True, segmentation=None)
        if attributes := entry.pop('attributes', None):
            attributes = attributes if isinstance(attributes, dict) else {'attributes': True}
            entry['cvat_mask'] = _is_cvat_mask(entry, attributes)
            entry['attributes'] = attributes.pop('rotation', None)
            unread.update(key for key, value in attributes.items() if value)
        if not known.issuperset(entry):
            others = [key for key, value in entry.items() if value and key not in known]
            known.update(others)
            unread.update(others)
        return _Annotation._make(map(entry.get, _Annotation._fields))

    with progress(f'Parsing {file.name}') as parsed:
        content = read_json(file, shrink, _without_polygons if skips_polygons else None)
    source.note_unread_fields(f'Fields of the annotations in {file}', unread)
    if not isinstance(content, dict):
        raise UserError(
            f'{file} is not a COCO annotation file: that is an object with "images", '
            '"annotations" and "categories". A list of results has no images or class names.'
        )
    content.setdefault('annotations', [])  # A test split may be published without them.
    for key, needs in (
        ('images', ('id', 'file_name')),
        ('categories', ('id', 'name')),
        ('annotations', ('image_id', 'category_id')),
    ):
        if not isinstance(content.get(key), list):
            raise UserError(f'{file} is not a COCO annotation file: it has no list "{key}".')
        for position, entry in enumerate(content[key], 1):
            if key == 'annotations':
                whole = isinstance(entry, _Annotation)
            else:
                whole = isinstance(entry, dict) and None not in map(entry.get, needs)
            if not whole:
                raise UserError(
                    f'{file}: entry {position} of "{key}" needs "{needs[0]}" and "{needs[1]}", '
                    f'but is {str(entry)[:200]}.'
                )
    return content


def _without_polygons(text: str) -> str:
    return _POLYGONS.sub('"segmentation":true', text)


def _lacks_a_box(entry: dict) -> bool:
    bbox = entry.get('bbox')
    return not bbox or bbox == [0, 0, 0, 0]


def _is_cvat_mask(entry: dict, attributes: dict) -> bool:
    """CVAT gives each shape `occluded`, and sets `iscrowd` just to say that a mask is in runs."""
    is_in_runs = isinstance(entry.get('segmentation'), dict)
    called_a_crowd = attributes.get('iscrowd') or attributes.get('is_crowd')
    return is_in_runs and 'occluded' in attributes and not called_a_crowd


def _add_categories(
    draft: Draft, file: Path, categories: list[dict], annotations: list[_Annotation]
) -> dict[int | str, int]:
    """Declare the classes in the file's order, as stock does. Gives labels by category id."""
    used = {_key(one.category_id) for one in annotations}
    children = Counter(tidy_name(category.get('supercategory')) for category in categories)
    labels: dict[int | str, int] = {}
    for category in categories:
        key, name = _key(category['id']), tidy_name(category['name'])
        if not name:
            raise UserError(f'{file}: the category with id {key} has an empty name.')
        is_own_child = tidy_name(category.get('supercategory')) == name
        if key not in used and children[name] and not is_own_child:
            draft.source.findings.add('super_category', None, f'{file}: {name!r}, id {key}')
            continue
        if key in labels and labels[key] != draft.classes.get(name):
            raise UserError(f'{file}: the category id {key} has two names. Give each its own id.')
        if name in draft.classes and key in used and draft.category_ids[name] in used - {key}:
            ids = f'{draft.category_ids[name]} and {key}'
            draft.source.findings.add('merged_class', None, f'{file}: {name!r} has the ids {ids}')
        labels[key] = draft.label(name)
        if key in used or name not in draft.category_ids:
            draft.category_ids[name] = key
    return labels


def _add_images(draft: Draft, file: Path, images: list[dict]) -> dict[int | str, int]:
    """Gives the draft's rows by image id."""
    finder = ImageFinder(draft.source, file, draft.split, [str(one['file_name']) for one in images])
    keys, origin = [_key(image['id']) for image in images], str(file)
    # Results must give the ids as the file has them.
    numbered = all(isinstance(key, int) and abs(key) < 2**63 for key in keys)
    numbered &= not all(isinstance(image['id'], str) for image in images)
    rows: dict[int | str, int] = {}
    names: dict[int | str, str] = {}
    for key, image in zip(keys, images):
        name = str(image['file_name'])
        if names.setdefault(key, name) != name:
            raise UserError(
                f'{file}: the image id {key} is both {names[key]} and {name}, so its boxes may '
                'belong to either. Give each image its own id.'
            )
        if key in rows:
            draft.note('repeated_image', f'{file}: {name}, id {key}, read once')
            continue
        try:
            size = json_number(image.get('width') or 0), json_number(image.get('height') or 0)
        except (TypeError, ValueError, OverflowError):
            raise UserError(f'{file}, image {key}: width and height must be numbers.') from None
        id = int(key) if numbered else str(image['id'])
        rows[key] = draft.add_image(finder.find(name), origin, *size, id=id)
    return rows


def _key(id: Any) -> int | str:
    """An id in a form in which 7, 7.0 and "7" are equal. "007" stays text."""
    if type(id) is int:
        return id
    text = str(id).strip()
    whole = re.fullmatch(r'(0|-?[1-9][0-9]{0,30})(\.0)?', text)
    return int(whole[1]) if whole else text


def _flag(value: Any) -> bool:
    return parse_flag(str(value), '')
