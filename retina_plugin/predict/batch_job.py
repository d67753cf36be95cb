"""Running a detector over many files, and saving what it finds."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from retina_plugin.data.progress import progress
from retina_plugin.errors import UserError
from retina_plugin.files import atomic_write
from retina_plugin.predict import writers
from retina_plugin.predict.detector import Detector
from retina_plugin.predict.drawing import Painter, backdrop
from retina_plugin.predict.inputs import Input
from retina_plugin.predict.pixels import as_rgb

JSON_FILE, CSV_FILE, COCO_FILE = 'predictions.json', 'predictions.csv', 'pseudo_labels.json'
DRAWN = 'drawn'
_JPEG = ('.jpg', '.jpeg')


@dataclass
class Summary:
    """How a run went. `capped` names the images that may have lost confident detections."""

    images: int = 0
    skipped: int = 0
    detections: Counter[str] = field(default_factory=Counter)
    capped: list[str] = field(default_factory=list)


def predict_files(
    detector: Detector,
    inputs: Sequence[Input],
    out: Path,
    *,
    painter: Painter | None = None,
    csv: bool = False,
    coco: bool = False,
    on_skip: Callable[[UserError], None],
) -> Summary:
    """Write `out`/predictions.json and the other outputs asked for, holding a batch at a time.

    Raises:
        UserError: No image could be read, or an output could not be written.
    """
    summary = Summary()
    waiting: deque[tuple[Input, tuple[int, int], Image.Image | None]] = deque()
    names = {each.name for each in inputs}

    def readable() -> Iterator[np.ndarray]:
        for source in progress('Detecting', inputs):
            try:
                image = as_rgb(source.path)
            except UserError as error:
                summary.skipped += 1
                on_skip(error)
                continue
            size = image.shape[1], image.shape[0]
            waiting.append((source, size, backdrop(image) if painter else None))
            yield image
            del image  # Or two huge images would be held while the next is read.

    with ExitStack() as stack:
        files = [writers.json_writer(out / JSON_FILE)]
        files += [writers.csv_writer(out / CSV_FILE)] if csv else []
        files += [writers.coco_writer(out / COCO_FILE, detector.classes)] if coco else []
        outputs = [stack.enter_context(file) for file in files]
        for found in detector.stream(readable(), tile_bar=True):
            source, size, picture = waiting.popleft()
            for write in outputs:
                write(writers.Prediction(source, *size, found))
            if painter and picture:
                path = out / DRAWN / _picture_name(source.name, names)
                _save(painter.draw(picture, found, size), path)
            summary.images += 1
            summary.detections.update(found.names)
            if found.capped:
                summary.capped.append(source.name)
        if not summary.images:
            raise UserError('None of the images could be read, so nothing was written.')
    return summary


def _picture_name(name: str, taken: set[str]) -> str:
    """A JPEG or PNG keeps its name. Another gets `.jpg` added, until no input is named so."""
    if name.lower().endswith((*_JPEG, '.png')):
        return name
    while name in taken:
        name += '.jpg'
    return name


def _save(picture: Image.Image, path: Path) -> None:
    with atomic_write(path) as file:
        if path.suffix.lower() in _JPEG:
            picture.save(file, 'JPEG', quality=90, subsampling=0)  # Subsampling smears thin lines.
        else:
            picture.save(file, 'PNG', compress_level=1)
