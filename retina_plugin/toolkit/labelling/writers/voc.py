"""Pascal VOC, in the devkit's layout, with coordinates from 0 as labelling tools count them."""

import json
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

from retina_plugin.data.labels.text import MODEL_LABELLED
from retina_plugin.toolkit.labelling.writers.common import Labelled, add_texts, write_text, xml_text

IMAGES = 'JPEGImages'


def write(folder: Path, classes: Sequence[str], images: Sequence[Labelled]) -> None:
    write_text(folder / 'ImageSets/Main/train.txt', (f'{image.stem}\n' for image in images))
    # CVAT needs the classes. Its labelmap.txt can't hold a name with a colon.
    write_text(folder / 'dataset_meta.json', [json.dumps({'labels': classes})])
    for image in images:
        root = add_texts(Element('annotation'), folder=IMAGES, filename=image.name)
        add_texts(root, **{MODEL_LABELLED: 'true'})
        add_texts(SubElement(root, 'size'), width=image.size[0], height=image.size[1], depth=3)
        for label, (x1, y1, x2, y2) in image.objects():
            entry = add_texts(SubElement(root, 'object'), name=classes[label])
            add_texts(entry, pose='Unspecified', truncated=0, difficult=0)
            add_texts(SubElement(entry, 'bndbox'), xmin=x1, ymin=y1, xmax=x2, ymax=y2)
        write_text(folder / f'Annotations/{image.stem}.xml', [xml_text(root)])
