"""A command's files in a folder: those of one run, and never in place of the user's."""

import json
import os
import shutil
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from retina_plugin.errors import UserError
from retina_plugin.files import StrPath, atomic_write
from retina_plugin.messages import warn

CURVES = 'curves.png'  # Of every `train`.
PREDICTIONS = 'predictions.json'  # Of every `predict`.
JOB_FILE = '.retina-job'  # Marks the folder of a `predict` that has not finished.
_RECORD = '.retina-{}'
_EARLIER = 'earlier_'


class Outputs:
    """Keeps one command's files in one folder apart from the user's.

    A hidden record in the folder has the size and date of each file that the command left there.
    Only a file that still matches it is replaced or deleted. One that has changed since is moved
    to a subfolder if its place is needed, and any other is refused.

    A command writes its files inside `with Outputs(...)`. If it fails, the earlier run's files are
    put back. A job that has made its files elsewhere calls `move_in` instead.

    Args:
        folder: Where the command writes.
        command: Its name. One command's files are not another's.
        names: What it may write, relative to `folder`. A name that ends in `/` is a subfolder.
        inputs: The files that it reads. None is ever replaced, moved or deleted.
    """

    def __init__(
        self,
        folder: StrPath,
        command: str,
        names: Iterable[str] = (),
        *,
        inputs: Iterable[StrPath | None] = (),
    ) -> None:
        self.folder = Path(folder)
        self._command = command
        self._names = list(names)
        self._inputs = inputs
        self._record = self.folder / _RECORD.format(command)
        self._known = recorded(folder, command)
        self._is_new = not os.path.exists(folder)
        self._before: dict[str, tuple] = {}  # What was at each name that `add` has given out.
        self._copies: dict[str, bytes] = {}  # The earlier run's files, to put back on failure.
        self._moved: dict[str, Path] = {}  # Where each edited file was set aside.

    def check(self) -> None:
        """Raise UserError if a file is in the way. Nothing is changed."""
        for name in self._names:
            if not os.path.lexists(os.path.join(self.folder, name.partition('/')[0])):
                continue
            obstacle = self._obstacle(name)
            if obstacle:
                raise UserError(
                    f'{obstacle} is in the way, and `retina {self._command}` did not write it. '
                    'Move it, or choose another place for the output.'
                )

    def __enter__(self) -> 'Outputs':
        self.check()
        self._reserve(self._names)
        for name in self._names:
            path = self.add(name)
            # One file alone is replaced whole or not at all, and it may be a large model.
            if len(self._names) > 1 and path.exists():
                self._copies[name] = path.read_bytes()
        return self

    def add(self, name: str) -> Path:
        """Make way for a file that is about to be written, and give its path."""
        if name not in self._before:
            self._make_way(name)
            self._before[name] = self._state(name)
        return self.folder / name

    def __exit__(self, failed: object, *_: object) -> None:
        written = {name for name, before in self._before.items() if self._state(name) != before}
        with suppress(OSError, UserError):
            if not failed:
                self._delete_unedited(self._before.keys() - written, written)
            elif self._copies or self._moved:
                for name in written:
                    self._undo(name)
                written -= self._moved.keys()
            self._move_back()
        self._close(written)

    def move_in(self, finished: Path, files: Mapping[str, str]) -> None:
        """Replace all that the command has in the folder with the files of a finished job.

        It can be called again after an interruption: a file that has left `finished` is in place.

        Args:
            files: For each name in the folder, the file's name in `finished`.
        """
        placed = []
        self._reserve(files)
        try:
            for name, source in files.items():
                if os.path.lexists(finished / source):
                    self._make_way(name)
                    (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(finished / source, self.folder / name)
                placed.append(name)
            self._delete_unedited(self._known.keys() - files.keys(), files)
        except OSError as error:  # As when Windows has a file open in a spreadsheet.
            raise UserError(
                f'Could not finish {self.folder}: {error}. Close any program that has its files '
                f'open. Those of this run that are missing are in {finished}.'
            ) from error
        finally:
            self._close(placed)
        self._say_what_is_left(files)

    def _obstacle(self, name: str) -> Path | None:
        """The user's file that stands where `name`, or a folder above it, is to go."""
        path = self.folder / name
        is_subfolder = name.endswith('/')
        for file in path.rglob('*') if is_subfolder else [path]:
            self._refuse_input(file)
        parts = name.split('/')
        for depth in range(1, len(parts)):
            above = self.folder.joinpath(*parts[:depth])
            if os.path.lexists(above) and not above.is_dir():
                return above
        if is_subfolder or not os.path.lexists(path):
            return None
        return path if path.is_dir() or name not in self._known else None

    @cached_property
    def _input_ids(self) -> set[tuple[int, int] | None]:
        return {_identity(path) for path in self._inputs if path}

    def _refuse_input(self, path: Path) -> None:
        identity = _identity(path)
        if identity and identity in self._input_ids:
            raise UserError(
                f'{path} is an input, and `retina {self._command}` would write over it. '
                'Choose another place for the output.'
            )

    def _reserve(self, names: Iterable[str]) -> None:
        """Record the names first, so that what a killed run leaves is not taken for the user's."""
        self._write_record(dict.fromkeys(names) | self._known)

    def _make_way(self, name: str) -> None:
        path = self.folder / name
        self._refuse_input(path)
        if _stamp(path) not in (None, self._known.get(name)):
            if not self._moved:
                self._aside = earlier_folder(self.folder, time.time())
            (self._aside / name).parent.mkdir(parents=True, exist_ok=True)
            self._moved[name] = Path(shutil.move(path, self._aside / name))

    def _state(self, name: str) -> tuple:
        return _identity(self.folder / name), _stamp(self.folder / name)

    def _undo(self, name: str) -> None:
        if name in self._copies:
            with atomic_write(self.folder / name) as file:
                file.write(self._copies[name])
        else:
            (self.folder / name).unlink(missing_ok=True)

    def _move_back(self) -> None:
        """The edited files whose places were not needed after all."""
        for name in [name for name in self._moved if not os.path.lexists(self.folder / name)]:
            aside = self._moved.pop(name)
            shutil.move(aside, self.folder / name)
            _remove_empty(aside.parent, self.folder)
            say_left([self.folder / name])

    def _delete_unedited(self, stale: Iterable[str], written: Iterable[str]) -> None:
        """Delete the earlier run's files of these names, unless the user has changed them."""
        paths = unedited(self.folder, {name: self._known.get(name) for name in stale})
        if not paths:
            return
        # By identity, as a name that differs in letter case may be the file just written.
        needed = self._input_ids | {_identity(self.folder / name) for name in written}
        for path in paths:
            if _identity(path) not in needed:
                path.unlink()
                _remove_empty(path.parent, self.folder)

    def _say_what_is_left(self, written: Collection[str]) -> None:
        """Warn of the files that lie among this run's, and that are not from it."""
        left = {name for name in self._known if name not in written}
        subfolders = {name.partition('/')[0] for name in (*written, *left) if '/' in name}
        for subfolder in subfolders:
            for above, _, files in os.walk(self.folder / subfolder):
                start = Path(above).relative_to(self.folder).as_posix()
                names = (f'{start}/{file}' for file in files if not file.startswith('.'))
                left.update(name for name in names if name not in written)
        say_left(self.folder / name for name in left)

    def _write_record(self, record: dict[str, Any]) -> None:
        with atomic_write(self._record) as file:
            file.write(json.dumps(record).encode())

    def _close(self, written: Iterable[str]) -> None:
        """Record what is there now, and say what was moved."""
        if self._moved:
            warn(
                f'{self.folder / min(self._moved)} is not as an earlier run left it. '
                f'It and any others in the way are kept in {self._aside}.'
            )
        record = recorded(self.folder, self._command)
        record.update((name, _stamp(self.folder / name)) for name in written)
        for name in [name for name in record if not os.path.lexists(self.folder / name)]:
            del record[name]
        # On a full disk the names recorded earlier will do, and the work's error matters more.
        with suppress(OSError, UserError):
            if record:
                self._write_record(record)
            else:
                self._record.unlink(missing_ok=True)
                if self._is_new:
                    self.folder.rmdir()


def recorded(folder: StrPath, command: str) -> dict[str, Any]:
    """The names that a command has written in a folder, each with its size and date."""
    try:
        record = dict(json.loads(Path(folder, _RECORD.format(command)).read_bytes()))
        return {name: stamp for name, stamp in record.items() if _stays_inside(name)}
    except (OSError, TypeError, ValueError):  # With no record, nothing is replaced.
        return {}


def unedited(folder: StrPath, record: dict[str, Any]) -> list[Path]:
    """The files of a `recorded` that are still as the command wrote them."""
    stamps = ((Path(folder, name), stamp) for name, stamp in record.items())
    return [path for path, stamp in stamps if stamp and stamp == _stamp(path)]


def by_products(folder: Path, entries: Iterable[str], is_given: bool) -> set[Path]:
    """What commands have left in and below a folder with these entries, that is nobody's data.

    Labels that `predict` wrote to be corrected are data. So are its detections once they have been
    edited, or if theirs `is_given` as the folder to read.
    """
    entries = list(entries)
    if JOB_FILE in entries:
        return set() if is_given else set(folder.rglob('*'))
    found: set[Path] = set()
    start = _RECORD.format('')
    homes = [folder, *(folder / name for name in entries if name.startswith(_EARLIER))]
    for command in (name.removeprefix(start) for name in entries if name.startswith(start)):
        record = recorded(folder, command)
        if command != 'predict':
            names = [*record, CURVES] if command == 'config' else list(record)
            found.update(home / name for home in homes for name in names)
        elif PREDICTIONS in record and not is_given:
            found.update(unedited(folder, record))
    return found


def say_left(paths: Iterable[Path]) -> None:
    """Warn that those of the user's files which exist now lie among a run's."""
    left = list(filter(os.path.lexists, paths))
    if left:
        more = f' and {len(left) - 1:,} more' if len(left) > 1 else ''
        warn(f'Left what you edited or added, which is not from this run: {min(left)}{more}.')


def earlier_folder(folder: Path, when: float) -> Path:
    """Make a new subfolder, named after a time, for files that are in the way."""
    name = time.strftime(f'{_EARLIER}%Y%m%d_%H%M%S', time.localtime(when))
    while (folder / name).exists():
        name += '+'
    (folder / name).mkdir()
    return folder / name


def _stays_inside(name: str) -> bool:
    path = Path(name)
    return not path.anchor and '..' not in path.parts


def _remove_empty(folder: Path, root: Path) -> None:
    with suppress(OSError):
        while folder != root:
            folder.rmdir()
            folder = folder.parent


def _stamp(path: Path) -> list[int] | None:
    with suppress(OSError):
        status = path.lstat()
        return [status.st_size, status.st_mtime_ns]
    return None


def _identity(path: StrPath) -> tuple[int, int] | None:
    """The same for every path to one file, through links or in another letter case."""
    with suppress(OSError):
        status = os.stat(path)
        return status.st_dev, status.st_ino
    return None
