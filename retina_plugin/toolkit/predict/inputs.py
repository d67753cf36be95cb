"""A job's inputs: images and videos with distinct names, or one camera."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from retina_plugin.errors import UserError
from retina_plugin.progress import in_threads
from retina_plugin.runtime.images.decoders import has_frames
from retina_plugin.runtime.inputs import find_files, is_video
from retina_plugin.toolkit.video.live import camera_name, is_camera


@dataclass(frozen=True, slots=True)
class Input:
    """A file or a camera.

    Attributes:
        number: Its place among the job's inputs, from 0.
        path: A file's absolute path. A camera's number or address, which may hold a password.
        name: What the outputs call it: a file's path from the folder that holds every input.
        has_frames: It is a video, an animation, a TIFF of several pages or a camera.
    """

    number: int
    path: str = field(repr=False)
    name: str
    has_frames: bool = False
    is_camera: bool = False

    @property
    def is_video(self) -> bool:
        """Whether its frames are drawn as a video."""
        return self.is_camera or is_video(self.name)


def find_inputs(
    given: Sequence[str], drawn: Path | None = None, written: Iterable[Path] = ()
) -> list[Input]:
    """The camera, or else the files that `find_files` gives for the same arguments.

    Raises:
        UserError: One of `given` leads to no image, or a camera is not the only input.
    """
    cameras = [text for text in given if is_camera(text)]
    if cameras:
        name = camera_name(cameras[0])
        if len(given) > 1:
            raise UserError(f'A camera never ends, so {name} must be the only input of its job.')
        return [Input(0, cameras[0], name, has_frames=True, is_camera=True)]
    names = find_files(given, drawn, written)
    framed = in_threads('Opening', lambda path: is_video(path) or has_frames(path), list(names), 8)
    return [
        Input(number, path, names[path], frames)
        for number, (path, frames) in enumerate(zip(names, framed, strict=True))
    ]
