"""Turning files, folders and globs into images and videos with distinct names."""

import glob
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from retina_plugin.errors import UserError
from retina_plugin.outputs import by_products
from retina_plugin.runtime.images.decoders import IMAGE_SUFFIXES

VIDEO_SUFFIXES = (
    *('.mp4', '.m4v', '.mov', '.mkv', '.webm', '.avi', '.wmv', '.asf'),
    *('.mpg', '.mpeg', '.ts', '.mts', '.m2ts', '.flv', '.3gp', '.ogv'),
)
# Pictures that can't be read. They are listed, so as to be named as skipped and not passed over.
_OTHER_PICTURES = ('.jxl', '.dng', '.dcm')
_LISTED = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, *_OTHER_PICTURES)


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def find_files(
    given: Sequence[str], drawn: Path | None = None, written: Iterable[Path] = ()
) -> dict[str, str]:
    """Each image or video once, in the order given. Folders are searched through their subfolders.

    Args:
        drawn: Where drawn pictures go. Those of an earlier run are not inputs.
        written: Other files of an earlier run, such as crops, which are not inputs either.

    Returns:
        By its absolute path, each file's name: its path from the folder that holds them all.

    Raises:
        UserError: One of `given` leads to no image, or only to such outputs.
    """
    if not given:
        raise UserError('There are no inputs. Give files, folders or globs.')
    earlier_files = set(map(os.path.realpath, written))
    earlier_folder = os.path.join(os.path.realpath(drawn), '') if drawn and drawn.exists() else ()

    def is_output(path: str) -> bool:
        real = os.path.realpath(path)
        return real in earlier_files or real.startswith(earlier_folder)

    paths: dict[str, None] = {}
    folders = set()
    for text in map(os.path.expanduser, given):
        found = [os.path.abspath(path) for path in _files_at(text)]
        if not found:
            raise UserError(
                f'There are no images at {text}. Give files, folders or globs. In a folder, these '
                f'are looked for: {" ".join([*IMAGE_SUFFIXES, *VIDEO_SUFFIXES])}'
            )
        if earlier_files or earlier_folder:
            found = [path for path in found if not is_output(path)]
        if not found:
            raise UserError(
                f'{text} is where the drawn pictures or crops go. Choose another --out.'
            )
        paths.update(dict.fromkeys(found))
        if os.path.isdir(text):
            folders.add(os.path.abspath(text))
        else:
            folders.update(map(os.path.dirname, found))
    home = os.path.join(os.path.commonpath(list(folders)), '')
    return {path: path[len(home) :].replace(os.sep, '/') for path in paths}


def _files_at(text: str) -> Iterator[str]:
    is_literal = os.path.lexists(text)  # A real name wins, even if it has [brackets].
    for match in [text] if is_literal else sorted(glob.glob(text, recursive=True)):
        if os.path.isdir(match):
            for folder, names in walk(Path(match)):
                yield from (os.path.join(folder, name) for name in names if _is_listed(name))
        elif is_literal or _is_listed(match):
            yield match


def _is_listed(name: str) -> bool:
    return name.lower().endswith(_LISTED)


def walk(
    root: Path, depth: int | None = None, skipped: dict[Path, str] | None = None
) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with its file names, sorted, through links but never round a loop of them.

    Our own reports and drawn pictures are passed over, as a work folder may lie among the data.
    `skipped` is given each folder that was not entered, with the reason.
    """
    skipped = {} if skipped is None else skipped
    pending: deque[tuple[Path, tuple[str, ...]]] = deque([(root, ())])
    ours: set[Path] = set()
    while pending:
        folder, above = pending.popleft()
        real = os.path.realpath(folder)
        if depth is not None and len(above) > depth:
            skipped[folder] = f'is more than {depth} folders down: give it as --data'
        elif above and not os.access(folder, os.R_OK | os.X_OK):
            skipped[folder] = 'cannot be read: check its permissions'
        elif real not in above:
            with os.scandir(folder) as listing:
                entries = list(listing)
            ours |= by_products(folder, (one.name for one in entries), is_given=not above)
            entries = [one for one in entries if not one.name.startswith(('.', '__MACOSX'))]
            files = sorted(one.name for one in entries if not one.is_dir())
            yield folder, [name for name in files if folder / name not in ours] if ours else files
            below = sorted(one.name for one in entries if one.is_dir())
            pending.extend((folder / name, (*above, real)) for name in below)
