"""CVAT for images 1.1."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

from retina_plugin.data.labels.text import MODEL_LABELLED
from retina_plugin.toolkit.labelling.writers.common import Labelled, add_texts, write_text, xml_text

IMAGES = 'images'


def write(folder: Path, classes: Sequence[str], images: Sequence[Labelled]) -> None:
    write_text(folder / 'annotations.xml', _parts(classes, images))


def _parts(classes: Sequence[str], images: Sequence[Labelled]) -> Iterator[str]:
    yield '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n'
    meta = add_texts(Element('meta'), **{MODEL_LABELLED: 'true'})
    task = add_texts(SubElement(meta, 'task'), size=len(images), mode='annotation')
    labels = SubElement(task, 'labels')
    for name in classes:
        add_texts(SubElement(labels, 'label'), name=name, type='any', attributes='')
    yield xml_text(meta)
    for id, image in enumerate(images):
        width, height = map(str, image.size)
        entry = Element('image', id=str(id), name=image.name, width=width, height=height)
        for label, box in image.objects():
            corners = dict(zip(('xtl', 'ytl', 'xbr', 'ybr'), map(str, box)))
            about = dict(label=classes[label], source='auto', occluded='0', z_order='0')
            SubElement(entry, 'box', about | corners)
        yield xml_text(entry)
    yield '</annotations>\n'
