"""A data set of detections for a person to correct in a labelling tool. It holds its images."""

import filecmp
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path, PurePosixPath

import numpy as np

from retina_plugin.data.labels.text import tidy_name
from retina_plugin.errors import UserError
from retina_plugin.files import atomic_write, fitted, writing
from retina_plugin.messages import warn
from retina_plugin.outputs import Outputs
from retina_plugin.runtime.images.raster import Raster
from retina_plugin.toolkit.labelling import rounds
from retina_plugin.toolkit.labelling.copies import SHOWN_PIXELS, save_copy, save_pixels
from retina_plugin.toolkit.labelling.writers import WRITERS, yolo
from retina_plugin.toolkit.labelling.writers.common import Labelled
from retina_plugin.toolkit.predict.detector import Detector
from retina_plugin.toolkit.predict.file_names import LABEL_IMAGES, LABELS
from retina_plugin.toolkit.predict.inputs import Input
from retina_plugin.toolkit.predict.pictures import safe_name
from retina_plugin.toolkit.predict.prediction import Prediction

_NOT_TEXT = re.compile('[\0-\x1f\ud800-\udfff\ufffe\uffff]')  # XML has no way to write these.
_ENDING = '_' * 24  # Room for a frame's number, a copy's number and an extension.
_PLAN = 'label_files.json'
_TOO_LARGE = '{} is too large for a labelling tool to show. Cut it up, or correct it on a map.'
_REDUCED = (
    'The labels hold images such as {} as the 8-bit RGB that the model saw. To train on the '
    'originals, name their folder with --images, in any format but yolo.'
)


class LabelSet:
    """Each image and frame with its boxes, least sure first.

    The images are saved in the job's folder as they come, and get their names at the end. `folder`
    keeps its own record of what was written, so a job without labels leaves it alone.

    Raises:
        UserError: `folder` is not one that `predict` made, or a class's name can't be written.
    """

    def __init__(
        self, folder: Path, job: Path, format: str, detector: Detector, sources: Sequence[Input]
    ) -> None:
        rounds.refuse_a_strangers(folder)
        self._folder = folder
        self._job = job
        self._writer = WRITERS[format]
        self._detector = detector
        self._classes = _class_names(detector.classes)
        self._sources = sources
        self._warned: set[str] = set()

    def save_image(self, prediction: Prediction, pixels: Raster) -> list[Path]:
        source = prediction.source
        stem = self._job / LABEL_IMAGES / str(source.number)
        if prediction.frame:
            stem = stem.with_name(f'{source.number}_{prediction.frame.number}')
            path = save_pixels(pixels, stem, lossy=source.is_video)
        else:
            path = save_copy(source.path, pixels, stem)
        if pixels.size[0] * pixels.size[1] > SHOWN_PIXELS:
            self._warn_once(_TOO_LARGE, source)
        elif pixels.deep or self._detector.input.bands:
            self._warn_once(_REDUCED, source)
        return [path]

    def describe(self, predictions: Iterable[Prediction]) -> None:
        """Write the annotations in the job's folder, and the list of files for `move_in`."""
        shared = rounds.make_way(self._folder, self._writer)
        names = _Names(self._sources, shared)
        sure = list(self._detector.sure.values())
        # An image that stays from an earlier round is in place: it is not in the job's folder.
        files = {f'{self._writer.IMAGES}/{path.name}': f'{LABELS}/-' for path in shared}
        images = []
        for prediction in predictions:
            (saved,) = (name for name in prediction.files if name.startswith(f'{LABEL_IMAGES}/'))
            name = names.take(prediction, self._job / saved)
            files.setdefault(f'{self._writer.IMAGES}/{name}', saved)
            images.append(_labelled(prediction, name, sure))
        images.sort(key=lambda image: image.uncertainty, reverse=True)
        annotations = self._job / LABELS
        with writing(annotations):
            self._writer.write(annotations, self._classes, images)
        for path in filter(Path.is_file, annotations.rglob('*')):
            name = path.relative_to(annotations).as_posix()
            files[name] = f'{LABELS}/{name}'
        with atomic_write(self._job / _PLAN) as file:
            file.write(json.dumps(files).encode())

    def move_in(self) -> None:
        files = json.loads((self._job / _PLAN).read_bytes())
        inputs = (source.path for source in self._sources)
        Outputs(self._folder, 'predict', inputs=inputs).move_in(self._job, files)

    def _warn_once(self, text: str, source: Input) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warn(text.format(source.name))


def _labelled(prediction: Prediction, name: str, sure: Sequence[float]) -> Labelled:
    found = prediction.found
    boxes = found.boxes.astype(float).round(2)  # As in predictions.json.
    boxes = boxes.clip(0, prediction.size * 2)
    kept = np.asarray((boxes[:, 2:] > boxes[:, :2]).all(axis=1))
    return Labelled(
        name=name,
        size=prediction.size,
        boxes=boxes[kept],
        labels=found.labels[kept],
        scores=found.scores[kept],
        uncertainty=prediction.uncertainty(sure),
    )


def _class_names(classes: Sequence[str]) -> list[str]:
    """As `--data` will read them."""
    names = list(map(tidy_name, classes))
    for given, name in zip(classes, names):
        if not name or _NOT_TEXT.search(name):
            raise UserError(f"--labels can't write the model's class {given!r}, as it is not text.")
    return names


class _Names:
    """Names with no folder, as tools drop those, that differ before their extensions.

    Args:
        earlier: Images that stay in the folder. A name of theirs goes only to the same file.
    """

    def __init__(self, sources: Sequence[Input], earlier: Iterable[Path]) -> None:
        self._uses = Counter(PurePosixPath(source.name).stem.casefold() for source in sources)
        self._taken = {yolo.CLASS_LIST}
        self._earlier = {path.stem.casefold(): path for path in earlier}

    def take(self, prediction: Prediction, saved: Path) -> str:
        stem = self._stem(prediction)
        for number in count(1):
            name = stem if number == 1 else f'{stem}_{number}'
            earlier = self._earlier.get(name.casefold())
            is_another = earlier and not filecmp.cmp(earlier, saved, shallow=False)
            if name.casefold() not in self._taken and not is_another:
                break
        self._taken.add(name.casefold())
        return earlier.name if earlier else name + saved.suffix

    def _stem(self, prediction: Prediction) -> str:
        """The file's own, after its folders if another file has it too."""
        path = PurePosixPath(prediction.source.name)
        folders = path.parent.parts if self._uses[path.stem.casefold()] > 1 else ()
        text = unicodedata.normalize('NFC', '_'.join([*folders, path.stem]))
        # In a list of images, a line that starts with # is a comment.
        text = re.sub('^#', '_', ''.join(c if c.isprintable() else '_' for c in text))
        stem = fitted(safe_name(text), _ENDING).removesuffix(_ENDING)
        return f'{stem}_{prediction.frame.number:06}' if prediction.frame else stem
