"""Files of many frames: a place in one, what is damaged, and the frames of an image file."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from retina_plugin.errors import UserError
from retina_plugin.messages import plural
from retina_plugin.progress import progress
from retina_plugin.runtime.images.decoders import open_file
from retina_plugin.runtime.images.values import DamagedImage, Samples

_NAMED = 20  # Stretches of damaged frames.


class BrokenVideo(UserError):
    """Some frames were read, and others can't be."""


@dataclass(frozen=True)
class Frame:
    """A place in a video, an animation or a TIFF of several pages.

    Attributes:
        number: From 0, counting skipped and damaged frames too.
        time: Seconds since the first frame. A TIFF's pages have none.
        duration: In a video, seconds until the next frame that is used, at the usual rate.
    """

    number: int
    time: float | None
    duration: float = 0


class Damage:
    """Which frames of a file could not be read."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._stretches: list[list[int]] = []
        self._last: Frame | None = None  # That was whole.

    def is_whole(self, frame: Frame, pixels: object) -> bool:
        """Take note of the next frame, whose pixels are None if it is damaged."""
        if pixels is not None:
            self._last = frame
        elif self._stretches and self._stretches[-1][1] == frame.number - 1:
            self._stretches[-1][1] = frame.number
        else:
            self._stretches.append([frame.number] * 2)
        return pixels is not None

    def report(self, reason: object = None) -> None:
        """Raise if any frame was lost, or if there was a `reason` to stop reading."""
        if self._last is None:
            why = reason or ('every frame is damaged' if self._stretches else 'it holds no frames')
            raise UserError(f'{self._path} could not be read as a video ({why}).')
        said = []
        if self._stretches:
            named = [f'{a}' if a == b else f'{a} to {b}' for a, b in self._stretches[:_NAMED]]
            count = sum(last + 1 - first for first, last in self._stretches)
            which = f'{plural(count, "frame")} {", ".join(named)}'
            more = f' and later ones, {count:,} in all' * (len(self._stretches) > _NAMED)
            said.append(f'{self._path} is damaged in {which}{more}.')
        if reason:
            time = '' if self._last.time is None else f', at {self._last.time:.2f} s'
            said.append(
                f'{self._path} is damaged or cut short ({reason}). Reading stopped after frame '
                f'{self._last.number}{time}.'
            )
        if said:
            raise BrokenVideo(' '.join([*said, 'The outputs hold the frames that were read.']))


def read_pages(path: str, step: int = 1) -> Iterator[tuple[Frame, Samples]]:
    """Every `step`th frame of an animation, or page of a TIFF.

    Raises:
        BrokenVideo: After the last one, if some were damaged or the file is cut short.
        UserError: None can be read.
    """
    damage = Damage(path)
    try:
        with open_file(path) as image:
            for number, (samples, time) in enumerate(progress(Path(path).name, image.pages())):
                frame = Frame(number, time)
                if damage.is_whole(frame, samples) and samples and number % step == 0:
                    yield frame, samples
    except DamagedImage as error:
        damage.report(error.__cause__ or error)
    damage.report()
