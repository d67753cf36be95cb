"""What every writer is given, and how its text reaches a file."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from retina_plugin.data.labels.drafts import Box


class Labelled(NamedTuple):
    """An upright image, whose name differs from the others' before its extension.

    Attributes:
        size: Width and height.
        boxes: (N, 4) xyxy pixels, inside the image.
        uncertainty: As in uncertainty.csv.
    """

    name: str
    size: tuple[int, int]
    boxes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    uncertainty: float

    @property
    def stem(self) -> str:
        return self.name.rpartition('.')[0]

    def objects(self) -> Iterator[tuple[int, Box]]:
        return zip(self.labels.tolist(), map(tuple, self.boxes.tolist()))


def write_text(path: Path, parts: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, 'w', encoding='utf-8', newline='\n') as file:
        file.writelines(parts)


def json_list(entries: Iterable[Any]) -> Iterator[str]:
    """A JSON list in parts, with an entry on each line."""
    yield '['
    for before, entry in zip(chain(['\n'], repeat(',\n')), entries):
        yield before + json.dumps(entry)  # In ASCII, as tools on Windows may not assume UTF-8.
    yield '\n]'


def add_texts(parent: Element, **texts: object) -> Element:
    """Give `parent` a child for each tag, and return it."""
    for tag, text in texts.items():
        SubElement(parent, tag).text = str(text)
    return parent


def xml_text(element: Element) -> str:
    indent(element)
    return tostring(element, 'unicode') + '\n'
