"""What becomes of the last round's labels, and of the user's work on them, in the next round."""

from itertools import count
from pathlib import Path
from types import ModuleType

from retina_plugin.errors import UserError
from retina_plugin.messages import warn
from retina_plugin.outputs import recorded, unedited
from retina_plugin.runtime.inputs import walk
from retina_plugin.toolkit.labelling.writers import label_studio


def refuse_a_strangers(folder: Path) -> None:
    """A data set of the user's own may well have a folder of this name."""
    if folder.is_file() or (_files_in(folder) and not recorded(folder, 'predict')):
        raise UserError(
            f'{folder} is in the way, and `retina predict` did not write it. Move it, or choose '
            'another --out.'
        )


def make_way(folder: Path, writer: ModuleType) -> list[Path]:
    """Keep the user's work in `folder` usable, and give the images that must stay there for that.

    Label Studio's exports and tasks name their images, so the rounds can share one folder. In any
    other case a folder that was worked in is moved whole, with the images that its labels fit.
    """
    record = recorded(folder, 'predict')
    ours = set(unedited(folder, record))
    theirs = [path for path in _files_in(folder) if path not in ours]
    if not theirs:
        return []
    is_edited = any(path.relative_to(folder).as_posix() in record for path in theirs)
    if writer is label_studio and label_studio.TASKS in record and not is_edited:
        return sorted(path for path in (folder / writer.IMAGES).glob('[!.]*') if path.is_file())
    names = (folder.with_name(f'{folder.name}_{number}') for number in count(1))
    moved = folder.rename(next(name for name in names if not name.exists()))
    warn(
        f'{folder} held your work, such as {theirs[0].name}, so it is now {moved}. Give that '
        'place to --corrections.'
    )
    return []


def _files_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        return []
    return [above / name for above, names in walk(folder) for name in names]
