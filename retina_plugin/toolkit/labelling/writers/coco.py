"""COCO JSON, in the layout that CVAT imports."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain, count
from pathlib import Path

from retina_plugin.data.labels.text import MODEL_LABELLED
from retina_plugin.toolkit.labelling.writers.common import Labelled, json_list, write_text

IMAGES = 'images/default'


def write(folder: Path, classes: Sequence[str], images: Sequence[Labelled]) -> None:
    """Ids count from 1, as CVAT reads the category 0 as no label."""
    info = {'description': 'Model-labelled by `retina predict --labels`', MODEL_LABELLED: True}
    categories = (dict(id=id, name=name, supercategory='') for id, name in enumerate(classes, 1))
    entries = (
        dict(id=id, file_name=image.name, width=image.size[0], height=image.size[1])
        for id, image in enumerate(images, 1)
    )
    parts = chain(
        [f'{{"info": {json.dumps(info)},\n"licenses": [],\n"categories": '],
        json_list(categories),
        [',\n"images": '],
        json_list(entries),
        [',\n"annotations": '],
        json_list(_annotations(images)),
        ['}\n'],
    )
    write_text(folder / 'annotations/instances_default.json', parts)


def _annotations(images: Sequence[Labelled]) -> Iterator[dict]:
    ids = count(1)
    for image_id, image in enumerate(images, 1):
        for label, (x1, y1, x2, y2) in image.objects():
            width, height = round(x2 - x1, 2), round(y2 - y1, 2)
            box = dict(bbox=[x1, y1, width, height], area=round(width * height, 4), iscrowd=0)
            yield dict(
                id=next(ids), image_id=image_id, category_id=label + 1, **box, segmentation=[]
            )
