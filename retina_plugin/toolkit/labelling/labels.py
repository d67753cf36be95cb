"""A data set of detections for a person to correct in a labelling tool. It holds its images."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, count
from operator import itemgetter
from pathlib import Path, PurePosixPath

import numpy as np

from retina_plugin.data.labels.layout import walk
from retina_plugin.data.labels.text import tidy_name
from retina_plugin.errors import UserError
from retina_plugin.files import fitted
from retina_plugin.outputs import OutputFolder, recorded, unedited
from retina_plugin.toolkit.labelling.copies import SHOWN_PIXELS, save_copy, save_pixels
from retina_plugin.toolkit.labelling.writers import WRITERS, yolo
from retina_plugin.toolkit.labelling.writers.common import Labelled
from retina_plugin.toolkit.predict.batch_job import warn
from retina_plugin.toolkit.predict.detector import Detector
from retina_plugin.toolkit.predict.inputs import Input
from retina_plugin.toolkit.predict.pictures import safe_name
from retina_plugin.toolkit.predict.writers import Prediction, Writer
from retina_plugin.toolkit.video.files import is_video

_NOT_TEXT = re.compile('[\0-\x1f\ud800-\udfff\ufffe\uffff]')  # XML has no way to write these.
_ENDING = '_' * 24  # Room for a frame's number, a copy's number and an extension.
_TOO_LARGE = '{} is too large for a labelling tool to show. Cut it up, or correct it on a map.'
_REDUCED = (
    'The labels hold images such as {} as the 8-bit RGB that the model saw. To train on the '
    'originals, name their folder with --images, in any format but yolo.'
)


@contextmanager
def labels_writer(
    folder: Path, format: str, detector: Detector, sources: Sequence[Input]
) -> Iterator[Writer]:
    """Each image and frame with its boxes, least sure first.

    `folder` keeps its own record of what was written, so a run without labels leaves it alone.

    Raises:
        UserError: `folder` holds someone's work, or a class's name can't be written.
    """
    _refuse_corrections(folder)
    writer, classes = WRITERS[format], _class_names(detector.classes)
    sure, names = list(detector.sure.values()), _Names(sources)
    images: list[tuple[float, Labelled]] = []
    warnings: dict[str, str] = {}

    def write(prediction: Prediction) -> None:
        source, pixels, size = prediction.source, prediction.pixels, prediction.size
        stem = pictures / names.take(prediction)
        if prediction.frame:
            path, encoded = save_pixels(pixels, stem, lossy=is_video(source.name)), True
        else:
            path, encoded = save_copy(source.path, pixels, stem)
        if size[0] * size[1] > SHOWN_PIXELS:
            warnings.setdefault(_TOO_LARGE, source.name)
        elif encoded and (pixels.deep or detector.input.bands):
            warnings.setdefault(_REDUCED, source.name)
        found = prediction.found
        boxes = found.boxes.astype(float).round(2).clip(0, size * 2)  # As in predictions.json.
        kept = np.asarray((boxes[:, 2:] > boxes[:, :2]).all(axis=1))
        image = Labelled(path.name, size, boxes[kept], found.labels[kept], found.scores[kept])
        images.append((prediction.uncertainty(sure), image))

    with OutputFolder(folder, 'predict', (), inputs=[one.path for one in sources]) as staging:
        (pictures := staging / writer.IMAGES).mkdir(parents=True)
        yield write
        images.sort(key=itemgetter(0), reverse=True)
        writer.write(staging, classes, [image for _, image in images])
    for text, name in warnings.items():
        warn(text.format(name))


def _refuse_corrections(folder: Path) -> None:
    """A corrected data set stays whole and where it is, with the images that its labels fit."""
    ours = set(unedited(folder, recorded(folder, 'predict')))
    files = [at / name for at, names in walk(folder) for name in names] if folder.exists() else []
    if theirs := [file for file in files if file not in ours]:
        raise UserError(
            f'{theirs[0]} is not as `retina predict` left it, so {folder} may hold your own labels '
            'or corrections. Move that folder, or choose another --out.'
        )


def _class_names(classes: Sequence[str]) -> list[str]:
    """As `--data` will read them."""
    names = list(map(tidy_name, classes))
    for given, name in zip(classes, names):
        if not name or _NOT_TEXT.search(name):
            raise UserError(f"--labels can't write the model's class {given!r}, as it is not text.")
    return names


class _Names:
    """Names with no folder, as tools drop those, and no extension, as label files change it."""

    def __init__(self, sources: Sequence[Input]) -> None:
        self._uses = Counter(PurePosixPath(one.name).stem.casefold() for one in sources)
        self._taken = {yolo.CLASS_LIST}

    def take(self, prediction: Prediction) -> str:
        """The file's own, after its folders if another file has it too."""
        path, frame = PurePosixPath(prediction.source.name), prediction.frame
        folders = path.parent.parts if self._uses[path.stem.casefold()] > 1 else ()
        text = unicodedata.normalize('NFC', '_'.join([*folders, path.stem]))
        # In a list of images, a line that starts with # is a comment.
        text = re.sub('^#', '_', ''.join(c if c.isprintable() else '_' for c in text))
        stem = fitted(safe_name(text), _ENDING).removesuffix(_ENDING)
        stem += f'_{frame.number:06}' if frame else ''
        tries = chain([stem], (f'{stem}_{number}' for number in count(2)))
        name = next(one for one in tries if one.casefold() not in self._taken)
        self._taken.add(name.casefold())
        return name
