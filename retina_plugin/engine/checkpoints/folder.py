"""The files that a run keeps in its work folder."""

import errno
import re
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from retina_plugin.errors import UserError
from retina_plugin.files import atomic_write

POINTER = 'last_checkpoint'
RESULTS = ('model.pth', 'metrics.json', 'history.json', 'curves.png', POINTER)


class CheckpointFolder:
    """Checkpoints named by a template such as `epoch_{}.pth`.

    `epoch_3_step_17.pth` is 17 steps into epoch 3, so it comes before `epoch_3.pth`.
    """

    def __init__(self, folder: str | Path, template: str) -> None:
        self.folder, self.template = Path(folder), Path(template)
        before, after = re.split(r'\{.*?\}', self.template.stem, maxsplit=1)
        self._pattern = re.compile(
            rf'{re.escape(before)}(\d+){re.escape(after)}(?:_step_(\d+))?'
            + re.escape(self.template.suffix)
        )

    def path(self, number: int, step: int | None = None) -> Path:
        """Where the checkpoint at the end of epoch or step `number`, or `step` into it, goes."""
        part = '' if step is None else f'_step_{step}'
        return self.folder / (self.template.stem.format(number) + part + self.template.suffix)

    def saved(self) -> list[Path]:
        """The checkpoints, oldest first. The order is in the names, as copying changes dates."""
        found = ((self._pattern.fullmatch(path.name), path) for path in self.folder.glob('*'))
        ranked = [(int(m[1]), int(m[2]) if m[2] else float('inf'), path) for m, path in found if m]
        return [path for _, _, path in sorted(ranked)]

    def prune(self, keep: int) -> None:
        """Delete all but the newest `keep` checkpoints. Below 1, keep them all."""
        for path in self.saved()[:-keep] if keep > 0 else ():
            path.unlink()


def claim(work_dir: Path) -> IO[str]:
    """Lock the folder against other runs, until the file is closed or the process dies.

    Raises:
        UserError: Another process is training in it.
    """
    file = (work_dir / '.lock').open('w')
    if sys.platform != 'win32':
        import fcntl

        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Any other error is a file system that has no locks.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                file.close()
                raise UserError(
                    f'Another run is training in {work_dir}. Stop it, or give another --work-dir.'
                ) from None
    return file


def point_to(work_dir: str | Path, checkpoint: Path) -> None:
    """Record the newest checkpoint where MMEngine looks for it."""
    with atomic_write(Path(work_dir, POINTER)) as file:
        file.write(bytes(checkpoint))


def remove_partial_files(folder: Path) -> None:
    """Delete what a process left behind when it was killed in the middle of `atomic_write`."""
    for path in folder.glob('.*.tmp'):
        if re.fullmatch(r'\..+\.\d+\.tmp', path.name):
            path.unlink()


def set_aside(paths: Iterable[Path], folder: Path) -> Path | None:
    """Move those files that exist into a new subfolder, and return it if there were any."""
    paths = [path for path in dict.fromkeys(paths) if path.exists()]
    if not paths:
        return None
    newest = max(path.stat().st_mtime for path in paths)
    name = time.strftime('earlier_%Y%m%d_%H%M%S', time.localtime(newest))
    while (folder / name).exists():
        name += '+'
    (folder / name).mkdir()
    for path in paths:
        path.rename(folder / name / path.name)
    return folder / name
