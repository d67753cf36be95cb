"""The files that a run keeps in its work folder."""

import locale
import os
import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from filelock import Timeout
from mmengine import Config

from retina_plugin.errors import UserError
from retina_plugin.files import atomic_write
from retina_plugin.locks import locked
from retina_plugin.outputs import CURVES, earlier_folder, recorded, say_left, unedited

POINTER = 'last_checkpoint'
_LOCK = '.retina-lock'
RESULTS = ('model.pth', 'metrics.json', 'history.json', CURVES, POINTER)


class CheckpointFolder:
    """Checkpoints named by a template such as `epoch_{}.pth`.

    `epoch_3_step_17.pth` is 17 steps into epoch 3, so it comes before `epoch_3.pth`.
    """

    def __init__(self, folder: str | Path, template: str) -> None:
        self.folder = Path(folder)
        self.template = Path(template)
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

    def prune(self, keep: int, may_delete: Callable[[Path], bool] = Path.is_file) -> None:
        """Delete all but the newest `keep` checkpoints. Below 1, keep them all."""
        for path in filter(may_delete, self.saved()[:-keep] if keep > 0 else ()):
            path.unlink()


def claim(work_dir: Path) -> ExitStack:
    """Lock the folder against other runs, until the result is closed or the process dies.

    Raises:
        UserError: Another process is training in it.
    """
    try:
        return locked(work_dir / _LOCK, wait=False)
    except Timeout:
        raise UserError(
            f'Another run is training in {work_dir}. Stop it, or give another --work-dir.'
        ) from None


def require_free(work_dir: Path) -> None:
    """Raise a UserError if a run is training in the folder. Nothing is made there."""
    if (work_dir / _LOCK).exists():
        claim(work_dir).close()


def peek(path: Path) -> dict[str, Any] | None:
    """A checkpoint whose tensors are not yet read or checked, or None if the file is not one."""
    try:
        checkpoint = torch.load(path, 'cpu', weights_only=True, mmap=True)
        return checkpoint if {'epoch', 'iter'} <= checkpoint['meta'].keys() else None
    except Exception:  # A file that is no checkpoint can raise nearly anything.
        return None


def last_checkpoint(work_dir: Path) -> dict[str, Any] | None:
    """A `peek` at the newest checkpoint of a run whose hooks are not known yet."""
    candidates: list[Path] = []
    for template in ('epoch_{}.pth', 'iter_{}.pth'):
        candidates += reversed(CheckpointFolder(work_dir, template).saved())
    if pointed := pointed_to(work_dir):
        candidates.append(pointed)
    return next(filter(None, map(peek, candidates)), None)


def pointed_to(work_dir: str | Path) -> Path | None:
    """The file that `point_to` or a stock hook recorded, in this folder if that has been moved."""
    pointer = Path(work_dir, POINTER)
    if not pointer.is_file():
        return None
    recorded_path = pointer.read_bytes().strip()
    try:
        path = Path(os.fsdecode(recorded_path))
    except UnicodeDecodeError:  # On Windows, a stock hook writes in the system's code page.
        path = Path(recorded_path.decode(locale.getpreferredencoding(), 'replace'))
    beside = pointer.with_name(path.name or POINTER)
    return beside if beside.exists() else path


def point_to(work_dir: str | Path, checkpoint: Path) -> None:
    """Record the newest checkpoint where MMEngine looks for it."""
    with atomic_write(Path(work_dir, POINTER)) as file:
        file.write(bytes(checkpoint))


def remove_partial_files(folder: Path) -> None:
    """Delete what a process left behind when it was killed in the middle of `atomic_write`."""
    for path in folder.glob('.*.tmp'):
        partial = re.fullmatch(r'\.(.+)\.\d+\.tmp', path.name)
        if partial and (partial[1] in RESULTS or partial[1].endswith('.pth')):
            path.unlink()


def drop_other_configs(cfg: Config, ending: str = '', own: bool = True) -> None:
    """Delete the work folder's copies of earlier runs' configs. Each is also beside its log.

    Args:
        ending: Only those whose names end so.
        own: This run has saved a copy of `cfg` there.
    """
    kept = {Path(cfg.work_dir, Path(cfg.filename or '').name)} if own else set()
    sources = set(cfg.text.splitlines())  # Among them, the paths of the config and its bases.
    for path in set(unedited(cfg.work_dir, recorded(cfg.work_dir, 'config'))) - kept:
        if (
            path.name.endswith(ending)
            and not {os.path.abspath(path), str(path.resolve())} & sources
        ):
            path.unlink()


def set_aside(paths: Iterable[Path], folder: Path) -> Path | None:
    """Move those files that exist into a new subfolder, and return it if there were any.

    What `retina test` wrote beside a model goes with it.
    """
    paths = [path for path in dict.fromkeys(paths) if path.exists()]
    if not paths:
        return None
    for model in [path for path in paths if path.name == RESULTS[0]]:
        record = recorded(model.parent, 'test')
        paths += [path for path in unedited(model.parent, record) if path not in paths]
        say_left(path for name in record if (path := model.parent / name) not in paths)
    earlier = earlier_folder(folder, max(path.stat().st_mtime for path in paths))
    for path in paths:
        path.rename(earlier / path.name)
    return earlier
