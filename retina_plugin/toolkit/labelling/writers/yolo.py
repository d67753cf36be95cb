"""Ultralytics' YOLO layout, which CVAT imports and labelImg edits in place."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from retina_plugin.data.labels.text import MODEL_LABELLED
from retina_plugin.toolkit.labelling.writers.common import Labelled, write_text

IMAGES = 'images/train'
CLASS_LIST = 'classes'  # labelImg's, among the label files. No image may take its name.


def write(folder: Path, classes: Sequence[str], images: Sequence[Labelled]) -> None:
    settings = {'train': 'train.txt', 'names': dict(enumerate(classes)), MODEL_LABELLED: True}
    write_text(
        folder / 'data.yaml', [yaml.safe_dump(settings, allow_unicode=True, sort_keys=False)]
    )
    write_text(folder / 'train.txt', (f'./{IMAGES}/{image.name}\n' for image in images))
    write_text(folder / f'labels/train/{CLASS_LIST}.txt', (f'{name}\n' for name in classes))
    for image in images:
        write_text(folder / f'labels/train/{image.stem}.txt', _lines(image))


def _lines(image: Labelled) -> Iterator[str]:
    for label, (x1, y1, x2, y2) in image.objects():
        pixels = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
        shares = (f'{value / side:.8f}' for value, side in zip(pixels, image.size * 2))
        yield f'{label} {" ".join(shares)}\n'
