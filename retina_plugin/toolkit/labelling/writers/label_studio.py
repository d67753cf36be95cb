"""Label Studio's tasks, whose boxes are predictions until a person submits them."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement

from retina_plugin.data.labels.readers.label_studio_tasks import MODEL_VERSION
from retina_plugin.toolkit.labelling.writers.common import Labelled, json_list, write_text, xml_text

IMAGES = 'images'
TASKS = 'tasks.json'

_IMAGE, _LABEL = 'image', 'label'  # The tags' names, as in Label Studio's own template.


def write(folder: Path, classes: Sequence[str], images: Sequence[Labelled]) -> None:
    """The images' addresses hold where `folder` is Label Studio's root for local files."""
    write_text(folder / TASKS, json_list(_task(image, classes) for image in images))
    write_text(folder / 'label_config.xml', [xml_text(_config(classes))])


def _task(image: Labelled, classes: Sequence[str]) -> dict:
    width, height = image.size
    about = dict(type='rectanglelabels', from_name=_LABEL, to_name=_IMAGE)
    sized = dict(original_width=width, original_height=height, image_rotation=0)
    regions = []
    for at, (label, (x1, y1, x2, y2)) in enumerate(image.objects()):
        shares = x1 / width, y1 / height, (x2 - x1) / width, (y2 - y1) / height
        place = dict(zip(('x', 'y', 'width', 'height'), (round(100 * one, 7) for one in shares)))
        value = dict(place, rotation=0, rectanglelabels=[classes[label]])
        score = round(float(image.scores[at]), 4)
        regions.append(dict(id=f'box{at}', **about, **sized, value=value, score=score))
    url = f'/data/local-files/?d={quote(f"{IMAGES}/{image.name}")}'
    sureness = round(1 / (1 + image.uncertainty), 6)  # Label Studio takes a low score for doubt.
    prediction = dict(model_version=MODEL_VERSION, score=sureness, result=regions)
    return dict(data={_IMAGE: url}, predictions=[prediction])


def _config(classes: Sequence[str]) -> Element:
    view = Element('View')
    SubElement(view, 'Image', name=_IMAGE, value=f'${_IMAGE}', zoom='true', zoomControl='true')
    labels = SubElement(view, 'RectangleLabels', name=_LABEL, toName=_IMAGE)
    for name in classes:
        # In a value, $word stands for a field of the task. An alias is saved in the value's place.
        shown = name.replace('$', '\N{FULLWIDTH DOLLAR SIGN}')
        SubElement(labels, 'Label', {'alias': name} if shown != name else {}, value=shown)
    return view
