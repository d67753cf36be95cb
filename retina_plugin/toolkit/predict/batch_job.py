"""Running a detector over many files, and keeping count of what it finds."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from retina_plugin.errors import UserError
from retina_plugin.messages import warn
from retina_plugin.progress import progress
from retina_plugin.runtime.images.raster import Raster, open_raster
from retina_plugin.toolkit.predict.detections import NO_TRACK
from retina_plugin.toolkit.predict.detector import Detector
from retina_plugin.toolkit.predict.inputs import Input
from retina_plugin.toolkit.predict.painter import MIN_SIDE, backdrop
from retina_plugin.toolkit.predict.writers import Prediction
from retina_plugin.toolkit.video.files import is_video, read_frames
from retina_plugin.toolkit.video.frames import BrokenVideo, Frame, read_pages
from retina_plugin.toolkit.video.tracking.camera import Scene
from retina_plugin.toolkit.video.tracking.tracker import Moment, follow


@dataclass
class Summary:
    """How a run went. It prints as the command's report.

    Attributes:
        images, frames: How many were looked at.
        skipped, broken: How many files could not be read at all, and videos only in part.
        capped: The images and videos that may have lost confident detections.
        thresholds: The lowest score that was kept, by class.
        outputs: What was written, by what it is.
        repeats: Detections that the map layer joined to another image's, and `detections` lacks.
        objects: When tracking, the distinct objects by class.
        glimpses: Detections that came and went within a frame, and are part of no object.
    """

    images: int = 0
    skipped: int = 0
    detections: Counter[str] = field(default_factory=Counter)
    capped: list[str] = field(default_factory=list)
    frames: int = 0
    broken: int = 0
    thresholds: dict[str, float] = field(default_factory=dict)
    outputs: dict[str, Path] = field(default_factory=dict)
    repeats: int = 0
    objects: Counter[str] | None = None
    glimpses: int = 0

    def count(self, prediction: Prediction) -> None:
        self.images += prediction.frame is None
        self.frames += prediction.frame is not None
        self.detections.update(prediction.found.names)
        if (ids := prediction.found.track_ids) is not None:
            self.glimpses += int((ids == NO_TRACK).sum())
        if prediction.found.capped and self.capped[-1:] != [prediction.source.name]:
            self.capped.append(prediction.source.name)

    def discount(self, names: Sequence[str]) -> None:
        """Take out detections of these classes, as each shows an object that is counted already."""
        self.detections -= Counter(names)
        self.repeats += len(names)

    def __repr__(self) -> str:
        seen = dict(Images=self.images, Frames=self.frames)
        title = ''.join(f'{what}: {count:,}. ' for what, count in seen.items() if count)
        lines = [f'{title}Detections: {self.detections.total():,}.']
        for name, count in self.detections.most_common(20):
            lines.append(f'{count:9,}  {name} (score {self.thresholds.get(name, 0):.2f} or more)')
        if self.objects is not None:
            lines.append(f'Distinct objects: {self.objects.total():,}.')
            lines += [f'{count:9,}  {name}' for name, count in self.objects.most_common()]
        if self.glimpses:
            lines.append(f'Boxes that lasted one frame, and are not counted: {self.glimpses:,}.')
        if self.repeats:
            lines.append(
                'An object in several images is counted once, here and in the map layer. The '
                f"other files list each image's own boxes, which are {self.repeats:,} more."
            )
        if not self.detections:
            lines.append(
                'Nothing scored above its threshold. `--threshold all` shows weaker detections.'
            )
        return '\n'.join(lines + [f'{what}: {path}' for what, path in self.outputs.items()])


def predictions(
    detector: Detector,
    inputs: Sequence[Input],
    summary: Summary,
    frame_step: int,
    drawing: bool,
    cropping: bool,
    tracking: bool,
) -> Generator[Prediction, None, None]:
    """Pair each result with its image, of which only what the outputs need is kept meanwhile."""
    waiting: deque[Callable[..., Prediction]] = deque()
    scenes: deque[Scene] = deque()
    tile = detector.rules.tile

    def noted(source: Input, frame: Frame | None, image: Raster) -> Raster:
        # A TIFF is decoded as it is read. It must fail here, and not in a batch with other images.
        if not (tile and drawing):  # Drawing reads it all.
            image.check(tile)
        picture = backdrop(image, 1 if is_video(source.name) else MIN_SIDE) if drawing else None
        if tracking and frame:
            scenes.append(Scene(image))
        kept: dict = dict(frame=frame, backdrop=picture, pixels=image if cropping else None)
        waiting.append(partial(Prediction, source, image.size, **kept))
        return image

    with closing(_images(detector, inputs, frame_step, summary, noted)) as images:
        made = (waiting.popleft()(found) for found in detector.stream(images, tile_bar=True))
        yield from _tracked(made, scenes) if tracking else made


def _tracked(made: Iterable[Prediction], scenes: deque[Scene]) -> Iterator[Prediction]:
    """Each file of frames is tracked by itself. `scenes` has each frame's by the time it comes."""

    def seen(each: Prediction) -> tuple[Moment, Prediction]:
        return Moment(each.found, scenes.popleft(), each.frame.time if each.frame else None), each

    for source, group in itertools.groupby(made, lambda each: each.source):
        if source.has_frames:
            for found, alive, each in follow(map(seen, group)):
                yield replace(each, found=found, alive=alive)
        else:
            yield from group


def _images(
    detector: Detector,
    inputs: Sequence[Input],
    frame_step: int,
    summary: Summary,
    noted: Callable[[Input, Frame | None, Raster], Raster],
) -> Generator[Raster, None, None]:
    """Each image and frame that can be read. Any other file is named, and counted in `summary`."""
    for source in progress('Detecting', inputs) if len(inputs) > 1 else inputs:
        try:
            if is_video(source.name):
                for frame, pixels in read_frames(source.path, frame_step):
                    yield noted(source, frame, detector.open(pixels))
            elif source.has_frames:
                for frame, samples in read_pages(source.path, frame_step):
                    yield noted(source, frame, Raster(samples, detector.input, source.path))
            else:
                yield noted(source, None, open_raster(source.path, detector.input))
        except BrokenVideo as error:
            summary.broken += 1
            warn(str(error))
        except UserError as error:
            summary.skipped += 1
            warn(f'Skipped: {error}')
