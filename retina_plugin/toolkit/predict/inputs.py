"""Turning files, folders and globs into a list of images and videos with distinct names."""

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from retina_plugin.data.labels.layout import IMAGE_SUFFIXES, is_image, walk
from retina_plugin.errors import UserError
from retina_plugin.progress import in_threads
from retina_plugin.runtime.images.decoders import has_frames
from retina_plugin.toolkit.video.files import VIDEO_SUFFIXES, is_video

# Pictures that can't be read. They are listed, so as to be named as skipped and not passed over.
_OTHER_PICTURES = ('.jxl', '.dng', '.dcm')


@dataclass(frozen=True, slots=True)
class Input:
    """An image's absolute path, and its name: the path from the folder that holds every input.

    Attributes:
        has_frames: It is a video, an animation or a TIFF of several pages.
    """

    path: str
    name: str
    has_frames: bool = False


def find_inputs(
    given: Sequence[str], drawn: Path | None = None, written: Iterable[Path] = ()
) -> list[Input]:
    """Each image or video once, in the order given. Folders are searched through their subfolders.

    Args:
        drawn: Where drawn pictures go. Those of an earlier run are not inputs.
        written: Other files of an earlier run, such as crops, which are not inputs either.

    Raises:
        UserError: One of `given` leads to no image, or only to such outputs.
    """
    if not given:
        raise UserError('There are no inputs. Give files, folders or globs.')
    folder = os.path.join(os.path.realpath(drawn), '') if drawn else ()
    ours = set(map(os.path.realpath, written))
    paths: dict[str, None] = {}
    homes = set()
    for text in map(os.path.expanduser, given):
        found = [os.path.abspath(path) for path in _images(text)]
        if not found:
            raise UserError(
                f'There are no images at {text}. Give files, folders or globs. In a folder, these '
                f'are looked for: {" ".join([*IMAGE_SUFFIXES, *VIDEO_SUFFIXES])}'
            )
        real = zip(found, map(os.path.realpath, found))
        found = [path for path, at in real if at not in ours and not at.startswith(folder)]
        if not found:
            raise UserError(
                f'{text} is where the drawn pictures or crops go. Choose another --out.'
            )
        paths.update(dict.fromkeys(found))
        homes |= (
            {os.path.abspath(text)} if os.path.isdir(text) else set(map(os.path.dirname, found))
        )
    home = os.path.commonpath(list(homes))
    framed = in_threads('Opening', lambda path: is_video(path) or has_frames(path), [*paths], 8)
    names = (Path(path).relative_to(home).as_posix() for path in paths)
    return [Input(*each) for each in zip(paths, names, framed, strict=True)]


def _images(text: str) -> Iterator[str]:
    literal = os.path.lexists(text)  # A real name wins, even if it has [brackets].
    for match in [text] if literal else sorted(glob.glob(text, recursive=True)):
        if os.path.isdir(match):
            for folder, names in walk(Path(match)):
                yield from (str(folder / name) for name in names if _is_picture(name))
        elif literal or _is_picture(match):
            yield match


def _is_picture(name: str) -> bool:
    return is_image(name) or is_video(name) or name.lower().endswith(_OTHER_PICTURES)
