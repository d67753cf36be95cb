"""The image files that predicting writes: drawn pictures and videos, and crops.

Each is encoded from bare pixels, so none carries its original's tags, such as a GPS position.
"""

import re
import unicodedata
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from PIL import Image

from retina_plugin.files import fitted, new_file
from retina_plugin.runtime.images.raster import Raster
from retina_plugin.toolkit.predict.inputs import Input
from retina_plugin.toolkit.predict.painter import Painter
from retina_plugin.toolkit.predict.prediction import Prediction
from retina_plugin.toolkit.video.files import video_writer
from retina_plugin.toolkit.video.frames import Frame

_JPEG = ('.jpg', '.jpeg')
_UNSAFE = re.compile(r'[\x00-\x1f\x7f<>:"/\\|?*]|^[. ]|[. ]$')
_DEVICE = re.compile(r'(con|prn|aux|nul|com\d|lpt\d) *(\.|$)', re.IGNORECASE)  # On Windows.


class Drawings:
    """Each image or video with its boxes, in `folder`. Only the video needs its calls in order.

    A JPEG, PNG or MP4 keeps its name. Another gets a suffix added, until the name is free. Each
    frame of an animation or page of a TIFF is drawn by itself.
    """

    def __init__(self, folder: Path, sources: Sequence[Input], painter: Painter) -> None:
        self._folder = folder
        self._painter = painter
        self._taken = {source.name for source in sources}
        self._renamed: dict[str, str] = {}
        for source in _drawn_whole(sources):
            if not source.name.lower().endswith((*_JPEG, '.png', '.mp4')):
                name = _free(source.name, '.mp4' if source.is_video else '.jpg', self._taken)
                self._renamed[source.name] = name
                self._taken.add(name)
        self._video = ExitStack()
        self._video_of: Input | None = None
        self._write_frame: Callable[[Image.Image, Frame], None]

    def names(self, sources: Sequence[Input]) -> Iterator[str]:
        """The file in `folder` of each of these that is drawn as one file."""
        return map(self._name, _drawn_whole(sources))

    def draw(self, prediction: Prediction, backdrop: Image.Image) -> Image.Image:
        found = prediction.found
        in_video = prediction.source.is_video
        return self._painter.draw(backdrop, found, prediction.size, in_video, found.track_ids)

    def save_still(self, prediction: Prediction, backdrop: Image.Image) -> Path:
        source = prediction.source
        if prediction.frame:
            name = _free(source.name, f'_{prediction.frame.number:06}.jpg', self._taken)
        else:
            name = self._name(source)
        save_picture(self.draw(prediction, backdrop), self._folder / name, quality=90)
        return self._folder / name

    def add_frame(self, prediction: Prediction, drawn: Image.Image) -> None:
        """Add to the open video, or start that of the frame's file."""
        assert prediction.frame
        if self._video_of is None:
            path = self._folder / self._name(prediction.source)
            writer = video_writer(path, drawn.size, live=prediction.source.is_camera)
            self._write_frame = self._video.enter_context(writer)
            self._video_of = prediction.source
        try:
            self._write_frame(drawn, prediction.frame)
        except OSError:
            with self._video:  # The writer names the cause.
                raise

    def end_video(self, unless_of: Input | None = None) -> None:
        if self._video_of != unless_of:
            self._video_of = None
            self._video.close()

    def _name(self, source: Input) -> str:
        return self._renamed.get(source.name, source.name)


def _drawn_whole(sources: Sequence[Input]) -> Iterator[Input]:
    return (source for source in sources if source.is_video or not source.has_frames)


def _free(name: str, suffix: str, taken: Container[str]) -> str:
    name = fitted(name, suffix)
    while name in taken:
        name = fitted(name, suffix)
    return name


def save_crops(
    folder: Path, class_folders: Sequence[str], prediction: Prediction, pixels: Raster
) -> list[Path]:
    """Each detection's pixels, as CLASS/IMAGE_NUMBER.jpg in `folder`."""
    source = prediction.source
    found = prediction.found
    suffix = '.jpg' if source.is_video or source.name.lower().endswith(_JPEG) else '.png'
    frame = f'_{prediction.frame.number:06}' if prediction.frame else ''
    size = np.array(prediction.size)
    boxes = found.boxes.astype(float).round(2)  # As in predictions.json.
    starts = np.floor(boxes[:, :2]).clip(0, size - 1).astype(int)
    ends = np.ceil(boxes[:, 2:]).clip(starts + 1, size).astype(int)
    paths = []
    for row in np.argsort(starts[:, 1]):  # From the top, as a large file is stored.
        x1, y1 = starts[row].tolist()
        x2, y2 = ends[row].tolist()
        name = fitted(source.name, f'{frame}_{row}{suffix}')
        path = folder / class_folders[found.labels[row]] / name
        save_picture(Image.fromarray(pixels[y1:y2, x1:x2]), path, quality=95)
        paths.append(path)
    return paths


def save_picture(picture: Image.Image, path: Path, quality: int) -> None:
    """As a JPEG of that quality or as a PNG, going by the path's suffix."""
    with new_file(path) as file:
        if path.suffix.lower() in _JPEG:
            # Subsampling would smear thin lines.
            picture.save(file, 'JPEG', quality=quality, subsampling=0)
        else:
            picture.save(file, 'PNG', compress_level=1)


def safe_name(text: str) -> str:
    """`text` as a file's name that every system allows."""
    name = _UNSAFE.sub('_', text) or '_'
    return f'_{name}' if _DEVICE.match(name) else name


def folder_names(classes: Sequence[str]) -> list[str]:
    """A folder name for each class that is its own, and is allowed on every system."""
    names = []
    taken = set()
    for label, text in enumerate(classes):
        name = safe_name(unicodedata.normalize('NFC', text)[:50])
        while name.casefold() in taken:
            name += f'_{label}'
        taken.add(name.casefold())
        names.append(name)
    return names
