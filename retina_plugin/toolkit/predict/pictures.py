"""The image files that predicting writes: drawn pictures and videos, and crops."""

import re
import unicodedata
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from retina_plugin.files import atomic_write, fitted
from retina_plugin.toolkit.predict.inputs import Input
from retina_plugin.toolkit.predict.painter import Painter
from retina_plugin.toolkit.predict.writers import Prediction, Writer
from retina_plugin.toolkit.video.files import is_video, video_writer

_JPEG = ('.jpg', '.jpeg')
_UNSAFE = re.compile(r'[\x00-\x1f\x7f<>:"/\\|?*]|^[. ]|[. ]$')
_DEVICE = re.compile(r'(con|prn|aux|nul|com\d|lpt\d) *(\.|$)', re.IGNORECASE)  # On Windows.


def drawn_names(inputs: Sequence[Input]) -> dict[str, str]:
    """A JPEG, PNG or MP4 keeps its name. Another gets a suffix added, until the name is free.

    An animation or a TIFF of several pages has no entry, as each frame is drawn by itself.
    """
    taken, names = {each.name for each in inputs}, {}
    for each in inputs:
        name, video = each.name, is_video(each.name)
        if each.has_frames and not video:
            continue
        if not name.lower().endswith((*_JPEG, '.png', '.mp4')):
            name = _free(name, '.mp4' if video else '.jpg', taken)
            taken.add(name)
        names[each.name] = name
    return names


def _free(name: str, suffix: str, taken: Container[str]) -> str:
    while (name := fitted(name, suffix)) in taken:
        pass
    return name


@contextmanager
def drawn_writer(folder: Path, names: Mapping[str, str], painter: Painter) -> Iterator[Writer]:
    """Each image or video with its boxes, under its entry in `names`."""
    taken = set(names.values())
    playing: Input | None = None
    add_frame: Callable[..., None]
    with ExitStack() as video:

        def write(prediction: Prediction) -> None:
            nonlocal playing, add_frame
            source, frame = prediction.source, prediction.frame
            assert prediction.backdrop is not None
            moving = frame if is_video(source.name) else None
            found = prediction.found
            picture = painter.draw(
                prediction.backdrop, found, prediction.size, bool(moving), found.track_ids
            )
            if frame and not moving:
                path = folder / _free(source.name, f'_{frame.number:06}.jpg', taken)
            else:
                path = folder / names[source.name]
            if source != playing:
                video.close()
            if moving is None:
                with atomic_write(path) as file:
                    _save(picture, file, path.suffix, quality=90)
                return
            if source != playing:
                playing, add_frame = source, video.enter_context(video_writer(path, picture.size))
            add_frame(picture, moving)

        yield write


@contextmanager
def crop_writer(folder: Path, classes: Sequence[str]) -> Iterator[Writer]:
    """Each detection's pixels, as CLASS/IMAGE_NUMBER.jpg in `folder`."""
    folders = folder_names(classes)

    def write(prediction: Prediction) -> None:
        name, frame, found = prediction.source.name, prediction.frame, prediction.found
        suffix = '.jpg' if is_video(name) or name.lower().endswith(_JPEG) else '.png'
        number = f'_{frame.number:06}' if frame else ''
        size = np.array(prediction.size)
        boxes = found.boxes.astype(float).round(2)  # As in predictions.json.
        starts = np.floor(boxes[:, :2]).clip(0, size - 1).astype(int)
        ends = np.ceil(boxes[:, 2:]).clip(starts + 1, size).astype(int)
        for row in np.argsort(starts[:, 1]):  # From the top, as a large file is stored.
            (x1, y1), (x2, y2) = starts[row].tolist(), ends[row].tolist()
            path = folder / folders[found.labels[row]] / fitted(name, f'{number}_{row}{suffix}')
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, 'wb') as file:  # Waiting for the disk after each would be slow.
                _save(Image.fromarray(prediction.pixels[y1:y2, x1:x2]), file, suffix, quality=95)

    yield write


def safe_name(text: str) -> str:
    """`text` as a file's name that every system allows."""
    name = _UNSAFE.sub('_', text) or '_'
    return f'_{name}' if _DEVICE.match(name) else name


def folder_names(classes: Sequence[str]) -> list[str]:
    """A folder name for each class that is its own, and is allowed on every system."""
    names, taken = [], set()
    for label, text in enumerate(classes):
        name = safe_name(unicodedata.normalize('NFC', text)[:50])
        while name.casefold() in taken:
            name += f'_{label}'
        taken.add(name.casefold())
        names.append(name)
    return names


def _save(picture: Image.Image, file: BinaryIO, suffix: str, quality: int) -> None:
    if suffix.lower() in _JPEG:
        picture.save(file, 'JPEG', quality=quality, subsampling=0)  # Subsampling smears thin lines.
    else:
        picture.save(file, 'PNG', compress_level=1)
