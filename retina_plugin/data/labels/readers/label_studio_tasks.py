"""The tasks of a Label Studio file, in one form whether it is JSON or JSON-MIN."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from retina_plugin.data.labels.text import read_json
from retina_plugin.errors import UserError

MODEL_VERSION = 'retina-plugin'  # Of the predictions that `retina predict --labels` writes.

_GEOMETRY = ('x', 'y', 'width', 'height', 'rotation', 'radiusX', 'radiusY', 'points')
_DRAWN = {'x', 'points', 'rle', 'vertices', 'imageDataURL'}
_LABELS = ('rectanglelabels', 'polygonlabels', 'ellipselabels', 'labels')


class Region(NamedTuple):
    """A shape, with its classes, its image's width and height, and the name of that image's tag."""

    value: dict
    names: list
    size: tuple[Any, Any]
    target: str | None


class Annotation(NamedTuple):
    """One person's answer to a task. Of several, the one with the highest `rank` counts."""

    task: Any
    rank: tuple[bool, str]
    regions: list[Region]


class Task(NamedTuple):
    id: Any
    data: dict
    annotations: list[Annotation]  # Those that were submitted, and neither skipped nor rejected.


def read_tasks(file: Path) -> tuple[list[Task], bool]:
    """The tasks, and whether they are as `retina predict --labels` wrote them.

    Those are read as the model's labels. Label Studio gives every task that it exports a list of
    annotations, so the same predictions no longer count once they have been through it.

    Raises:
        UserError: It is not a list of tasks.
    """
    content = read_json(file)
    if not (isinstance(content, list) and content):
        raise UserError(f'{file} is not an export of Label Studio: that is a list of tasks.')
    ours, tasks = all(map(_is_ours, content)), []
    for number, entry in enumerate(content, 1):
        try:
            id = entry.get('id', number)
            is_full = isinstance(entry.get('data'), dict)
            tasks.append(_full(id, entry, ours) if is_full else _short(id, entry))
        except (AttributeError, LookupError, TypeError):
            raise UserError(
                f'{file}: entry {number} is not a task as Label Studio exports it, but '
                f'{str(entry)[:200]}.'
            ) from None
    return tasks, ours


def _is_ours(entry: Any) -> bool:
    match entry:
        case {'predictions': [{'model_version': version}]}:
            return version == MODEL_VERSION and 'annotations' not in entry
    return False


def _full(id: Any, entry: dict, ours: bool) -> Task:
    given = entry['predictions'] if ours else entry.get('annotations') or entry.get('completions')
    annotations = [
        Annotation(
            id,
            _rank(one),
            _regions((part['value'], part) for part in one['result'] or () if 'value' in part),
        )
        for one in given or ()
        if not (one.get('was_cancelled') or one.get('skipped'))
        and one.get('last_action') != 'rejected'
    ]
    return Task(id, entry['data'], annotations)


def _short(id: Any, entry: dict) -> Task:
    """JSON-MIN has an entry for each annotation, and one with no regions for a task with none."""
    lists = (one for one in entry.values() if isinstance(one, list))
    regions = _regions((one, one) for some in lists for one in some if isinstance(one, dict))
    submitted = regions or entry.get('annotation_id')
    return Task(id, entry, [Annotation(id, _rank(entry), regions)] if submitted else [])


def _rank(annotation: dict) -> tuple[bool, str]:
    when = annotation.get('updated_at') or annotation.get('created_at') or ''
    return bool(annotation.get('ground_truth')), str(when)


def _regions(parts: Iterable[tuple[dict, dict]]) -> list[Region]:
    """From each value and what holds it. A region is repeated for each thing that is said of it."""
    regions: dict[str, Region] = {}
    for value, holder in parts:
        if _DRAWN.isdisjoint(value):
            continue
        key = repr([holder.get('id'), *map(value.get, _GEOMETRY)])
        size = holder.get('original_width'), holder.get('original_height')
        target = holder.get('to_name') and str(holder['to_name'])
        names = regions.setdefault(key, Region(value, [], size, target)).names
        for given in filter(None, map(value.get, _LABELS)):
            listed = given if isinstance(given, list) else [given]
            names += [name for name in listed if name not in names]
    return list(regions.values())
