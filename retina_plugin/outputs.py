"""A command's files in a folder: those of one run, and never in place of the user's."""

import json
import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from retina_plugin.errors import UserError
from retina_plugin.files import StrPath, atomic_write
from retina_plugin.messages import warn

CURVES, PREDICTIONS = 'curves.png', 'predictions.json'  # Of every `train`, and every `predict`.
_RECORD, _EARLIER = '.retina-{}', 'earlier_'


class _Guard:
    """What keeps one command's files in one folder apart from the user's.

    A hidden record in the folder has the size and date of each file that the command left there.
    Only a file that still matches it is replaced or deleted. One that has changed since is moved
    to a subfolder if its place is needed, and any other is refused.

    Args:
        folder: Where the command writes.
        command: Its name. One command's files are not another's.
        names: What it may write, relative to `folder`. A name that ends in `/` is a subfolder.
        inputs: The files that it reads. None is ever replaced, moved or deleted.

    Raises:
        UserError: On entering, before anything is changed, if a file is in the way.
    """

    def __init__(
        self,
        folder: StrPath,
        command: str,
        names: Iterable[str],
        *,
        inputs: Iterable[StrPath | None] = (),
    ) -> None:
        self.folder, self._command = Path(folder), command
        self._record = self.folder / _RECORD.format(command)
        self._names, self._inputs = list(names), inputs
        self._known, self._is_new = recorded(folder, command), not os.path.exists(folder)
        self._moved: dict[str, Path] = {}

    def _refuse_what_is_in_the_way(self) -> None:
        for name in self._names:
            path = self.folder / name
            for each in path.rglob('*') if name.endswith('/') else [path]:
                self._refuse_input(each)
            folders = [self.folder / one for one in Path(f'{name}_').parents[:-1]]
            others = [one for one in folders if os.path.lexists(one) and not one.is_dir()]
            if not name.endswith('/') and os.path.lexists(path):
                others += [path] * (path.is_dir() or name not in self._known)
            if others:
                raise UserError(
                    f'{others[0]} is in the way, and `retina {self._command}` did not write it. '
                    'Move it, or choose another place for the output.'
                )

    @cached_property
    def _input_ids(self) -> set[tuple[int, int] | None]:
        return {_identity(path) for path in self._inputs if path}

    def _refuse_input(self, path: Path) -> None:
        if (identity := _identity(path)) and identity in self._input_ids:
            raise UserError(
                f'{path} is an input, and `retina {self._command}` would write over it. '
                'Choose another place for the output.'
            )

    def _make_way(self, name: str) -> None:
        path = self.folder / name
        self._refuse_input(path)
        if _stamp(path) not in (None, self._known.get(name)):
            if not self._moved:
                self._aside = earlier_folder(self.folder, time.time())
            (self._aside / name).parent.mkdir(parents=True, exist_ok=True)
            self._moved[name] = Path(shutil.move(path, self._aside / name))

    def _write_record(self, record: dict[str, Any]) -> None:
        with atomic_write(self._record) as file:
            file.write(json.dumps(record).encode())

    def _close(self, written: Iterable[str]) -> None:
        """Record what is there now, and say what was moved."""
        if self._moved:
            warn(
                f'{self.folder / min(self._moved)} was not as `retina {self._command}` last wrote '
                f'it. It and any others in the way are kept in {self._aside}.'
            )
        stamps = {name: _stamp(self.folder / name) for name in written}
        stamps = recorded(self.folder, self._command) | stamps
        record = {name: at for name, at in stamps.items() if os.path.lexists(self.folder / name)}
        # On a full disk the names recorded earlier will do, and the work's error matters more.
        with suppress(OSError, UserError):
            if record:
                self._write_record(record)
            else:
                self._record.unlink(missing_ok=True)
                if self._is_new:
                    self.folder.rmdir()


class Outputs(_Guard):
    """A few named files, which the command writes in place inside `with Outputs(...)`.

    If it succeeds, an earlier run's file that it did not write again is deleted. If it fails, the
    earlier run's files are put back.
    """

    def __enter__(self) -> 'Outputs':
        self._refuse_what_is_in_the_way()
        # Names are recorded first, so that what a killed run leaves is not taken for a stranger's.
        self._write_record({**dict.fromkeys(self._names), **self._known})
        self._before: dict[str, tuple] = {}
        paths = [self.add(name) for name in self._names]
        # One file alone is replaced whole or not at all, and it may be a large model.
        self._copies = {at: at.read_bytes() for at in paths if len(paths) > 1 and at.exists()}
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
                for name in self._before.keys() - written:
                    (self.folder / name).unlink(missing_ok=True)
            elif self._copies or self._moved:
                for name in written:
                    self._undo(name)
                written -= self._moved.keys()
            self._move_back()
        self._close(written)

    def _state(self, name: str) -> tuple:
        return _identity(self.folder / name), _stamp(self.folder / name)

    def _undo(self, name: str) -> None:
        if (path := self.folder / name) in self._copies:
            with atomic_write(path) as file:
                file.write(self._copies[path])
        else:
            path.unlink(missing_ok=True)

    def _move_back(self) -> None:
        """The edited files whose places were not needed after all."""
        for name in [name for name in self._moved if not os.path.lexists(self.folder / name)]:
            shutil.move(aside := self._moved.pop(name), self.folder / name)
            _remove_empty(aside.parent, self.folder)
            say_left([self.folder / name])


class OutputFolder(_Guard):
    """All that a command has in a folder, which a run replaces as a whole, once it has succeeded.

    Entering gives a hidden folder to write in. So a run that fails or is killed changes nothing.
    """

    def __enter__(self) -> Path:
        self._refuse_what_is_in_the_way()
        self._staging = self.folder / f'{self._record.name}.{os.getpid()}.tmp'
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staging.mkdir(parents=True)
        return self._staging

    def __exit__(self, failed: object, *_: object) -> None:
        written: list[str] = []
        try:
            if not failed:
                self._move_in(written)
                self._delete_the_rest(set(written))
            shutil.rmtree(self._staging, ignore_errors=True)
        except OSError as error:  # As when Windows has a file open in a spreadsheet.
            raise UserError(
                f'Could not finish {self.folder}: {error}. Close any program that has its files '
                f'open. Those of this run that are missing are in {self._staging}.'
            ) from error
        finally:
            self._close(written)

    def _move_in(self, written: list[str]) -> None:
        names = _files_in(self._staging, self._staging)
        self._write_record({name: _stamp(self._staging / name) for name in names} | self._known)
        for name in names:
            self._make_way(name)
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self._staging / name, self.folder / name)
            written.append(name)

    def _delete_the_rest(self, written: set[str]) -> None:
        for killed in self.folder.glob(f'{self._record.name}.*.tmp'):
            shutil.rmtree(killed, ignore_errors=True)
        # By identity, as a name that differs in letter case may be the file just written.
        needed = self._input_ids | {_identity(self.folder / name) for name in written}
        earlier = {name: at for name, at in self._known.items() if name not in written}
        for path in unedited(self.folder, earlier):
            if _identity(path) not in needed:
                path.unlink()
                _remove_empty(path.parent, self.folder)
        left = set(earlier)
        for top in {name.partition('/')[0] for name in (*written, *earlier) if '/' in name}:
            left.update(_files_in(self.folder / top, self.folder))
        say_left(self.folder / name for name in left - written if Path(name).name[0] != '.')


def recorded(folder: StrPath, command: str) -> dict[str, Any]:
    """The names that a command has written in a folder, each with its size and date."""
    try:
        record = dict(json.loads(Path(folder, _RECORD.format(command)).read_bytes()))
        return {
            n: at for n, at in record.items() if not Path(n).anchor and '..' not in Path(n).parts
        }
    except (OSError, TypeError, ValueError):  # With no record, nothing is replaced.
        return {}


def unedited(folder: StrPath, record: dict[str, Any]) -> list[Path]:
    """The files of a `recorded` that are still as the command wrote them."""
    return [Path(folder, n) for n, at in record.items() if at and at == _stamp(Path(folder, n))]


def by_products(folder: Path, entries: Iterable[str], is_given: bool) -> set[Path]:
    """What commands have left in and below a folder with these entries, that is nobody's data.

    Labels that `predict` wrote to be corrected are data. So are its detections once they have been
    edited, or if theirs `is_given` as the folder to read.
    """
    found: set[Path] = set()
    entries, start = list(entries), _RECORD.format('')
    homes = [folder, *(folder / name for name in entries if name.startswith(_EARLIER))]
    for command in (name.removeprefix(start) for name in entries if name.startswith(start)):
        record = recorded(folder, command)
        if command != 'predict':
            names = [*record, *[CURVES] * (command == 'config')]
            found.update(home / name for home in homes for name in names)
        elif PREDICTIONS in record and not is_given:
            found.update(unedited(folder, record))
    return found


def say_left(paths: Iterable[Path]) -> None:
    """Warn that those of the user's files which exist now lie among a run's."""
    if left := list(filter(os.path.lexists, paths)):
        more = f' and {len(left) - 1:,} more' * (len(left) > 1)
        warn(f'Left what you edited or added, which is not from this run: {min(left)}{more}.')


def earlier_folder(folder: Path, when: float) -> Path:
    """Make a new subfolder, named after a time, for files that are in the way."""
    name = time.strftime(f'{_EARLIER}%Y%m%d_%H%M%S', time.localtime(when))
    while (folder / name).exists():
        name += '+'
    (folder / name).mkdir()
    return folder / name


def _files_in(folder: Path, root: Path) -> list[str]:
    return [path.relative_to(root).as_posix() for path in folder.rglob('*') if not path.is_dir()]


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
