"""A job's images and frames, decoded and resized ahead of the network."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image

from retina_plugin.errors import UserError
from retina_plugin.progress import progress
from retina_plugin.runtime.ahead import prepared, read_ahead
from retina_plugin.runtime.images.raster import Raster, open_raster
from retina_plugin.runtime.view import View
from retina_plugin.toolkit.predict.detector import Detector
from retina_plugin.toolkit.predict.exif import Shot, read_shot
from retina_plugin.toolkit.predict.inputs import Input
from retina_plugin.toolkit.predict.painter import backdrop, photo_side
from retina_plugin.toolkit.video.files import read_frames
from retina_plugin.toolkit.video.frames import Frame, read_pages
from retina_plugin.toolkit.video.live import live_frames
from retina_plugin.toolkit.video.tracking.camera import Scene


@dataclass(frozen=True)
class Needs:
    """What the outputs need of each image, besides its boxes. No more than that is kept."""

    backdrop: bool = False
    pixels: bool = False
    scene: bool = False
    shot: bool = False


@dataclass
class Loaded:
    """An image or a frame, with the parts that `Needs` asks for.

    Attributes:
        view: What the network is given for it, until the network has taken that.
    """

    source: Input
    frame: Frame | None
    size: tuple[int, int]
    view: Raster | View | None
    backdrop: Image.Image | None = None
    pixels: Raster | None = None
    scene: Scene | None = None
    shot: Shot | None = None


class Unreadable(NamedTuple):
    """A file, of which some or all could not be read."""

    source: Input
    error: UserError


class _Task(NamedTuple):
    """A still image that is yet to be opened, or a frame with its pixels."""

    source: Input
    frame: Frame | None = None
    image: Raster | None = None


class Reader:
    """Frames are decoded one after another. All else is done by worker threads."""

    def __init__(self, detector: Detector, needs: Needs, frame_step: int) -> None:
        self._detector = detector
        self._needs = needs
        self._frame_step = frame_step

    def read(
        self, sources: Iterable[Input], live: bool
    ) -> Generator[Loaded | Unreadable, None, None]:
        """In the order of `sources`. If `live`, each frame is taken only when it is asked for."""
        with closing(self._tasks(sources)) as tasks:
            if live:
                yield from map(self._load, tasks)
            else:
                yield from read_ahead(self._detector, self._load, tasks)

    def _tasks(self, sources: Iterable[Input]) -> Generator[_Task | Unreadable, None, None]:
        for source in sources:
            if not source.has_frames:
                yield _Task(source)
                continue
            try:
                yield from self._frames(source)
            except UserError as error:
                if source.is_camera:
                    raise
                yield Unreadable(source, error)

    def _frames(self, source: Input) -> Iterator[_Task]:
        if not source.is_video:
            for frame, samples in read_pages(source.path, self._frame_step):
                yield _Task(source, frame, Raster(samples, self._detector.input, source.path))
            return
        frames: Iterable
        if source.is_camera:
            frames = progress(source.name, live_frames(source.path, self._frame_step))
        else:
            frames = read_frames(source.path, self._frame_step)
        for frame, pixels in frames:
            yield _Task(source, frame, self._detector.open(pixels))

    def _load(self, task: _Task | Unreadable) -> Loaded | Unreadable:
        if isinstance(task, Unreadable):
            return task
        try:
            return self._loaded(*task)
        except UserError as error:
            return Unreadable(task.source, error)

    def _loaded(self, source: Input, frame: Frame | None, image: Raster | None) -> Loaded:
        if image is None:
            image = open_raster(source.path, self._detector.input)
        loaded = Loaded(source, frame, image.size, prepared(self._detector, image))
        if self._needs.backdrop:
            loaded.backdrop = self._backdrop(source, image)
        elif loaded.view is image:
            # A TIFF is decoded as it is read. It must fail here, and not on its way to the network.
            image.check(self._detector.input.tile)
        if self._needs.pixels:
            loaded.pixels = image
        if self._needs.scene and frame:
            loaded.scene = Scene(image)
        if self._needs.shot and not frame:
            loaded.shot = read_shot(source.path)
        return loaded

    def _backdrop(self, source: Input, image: Raster) -> Image.Image:
        if source.is_video:
            return backdrop(image, min_side=1)
        if self._detector.input.tile:  # Its objects may be a few pixels wide.
            return backdrop(image)
        return backdrop(image, max_side=photo_side(image.size))
