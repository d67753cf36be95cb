"""The folder in which a job works until it has finished, and what makes a job the same job."""

import json
import os
import shutil
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

from retina_plugin.errors import UserError
from retina_plugin.files import atomic_write
from retina_plugin.messages import warn
from retina_plugin.outputs import JOB_FILE, earlier_folder

UNFINISHED = 'unfinished'
JOURNAL_FILE = 'journal.jsonl'  # In that folder.
JobSettings = Mapping[str, Any]  # Plain values, each under the name by which the user knows it.
_CHUNK = 1 << 20  # Bytes.


def checksum(path: str | None) -> str | None:
    """What tells a file from another, wherever it lies. Any other text stands for itself."""
    if path is None or not os.path.isfile(path):
        return path
    total = 0
    with open(path, 'rb') as file:
        while chunk := file.read(_CHUNK):
            total = zlib.crc32(chunk, total)
    return f'a file with the checksum {total:08x}'


class JobFolder:
    """`unfinished/` in the output folder. The earlier outputs stay whole beside it meanwhile.

    Its hidden `JOB_FILE` has a line for the settings, and then one for each input.

    Args:
        names: Each input's name by its path, in the job's order.
    """

    def __init__(self, out: Path, settings: JobSettings, names: Mapping[str, str]) -> None:
        self.path = out / UNFINISHED
        self._settings = json.loads(json.dumps(settings))
        self._names = names
        self._job_file = self.path / JOB_FILE

    def open(self, resume: bool) -> bool:
        """Make the folder ready, and say whether an earlier job goes on in it.

        Raises:
            UserError: The folder is the user's, or `resume` was asked of a different job.
        """
        if not self._job_file.exists():
            self._refuse_a_strangers()
            if resume:
                warn(
                    f'{self.path.parent} has no job to resume, so this one starts at the beginning.'
                )
        elif resume:
            self._refuse_another_job()
            return True
        else:
            self._set_aside()
        with atomic_write(self._job_file) as file:
            file.write(json.dumps(self._settings).encode() + b'\n')
            file.writelines(json.dumps(stamp).encode() + b'\n' for stamp in self._stamps())
        return False

    def say_what_is_kept(self, done: str) -> None:
        """After a stop, with `done` such as '1,200 images'."""
        warn(
            f'Stopped after {done}. What was done is kept in {self.path}. To go on, give the same '
            'command with --resume.'
        )

    def remove(self) -> None:
        """`JOB_FILE` goes first, so that no part of a finished job is taken for a whole one."""
        self._job_file.unlink(missing_ok=True)
        shutil.rmtree(self.path, ignore_errors=True)

    def _refuse_a_strangers(self) -> None:
        if os.path.lexists(self.path) and (not self.path.is_dir() or any(self.path.glob('[!.]*'))):
            raise UserError(
                f'{self.path} is in the way, and holds no job of `retina predict`. Move it, or '
                'choose another place for the output.'
            )

    def _set_aside(self) -> None:
        aside = earlier_folder(self.path.parent, time.time())
        self.path.rename(aside / UNFINISHED)
        warn(
            f'An unfinished job was moved to {aside}, and this one starts at the beginning. To go '
            f'on with that job, give --resume --out {aside}. Otherwise you can delete it.'
        )

    def _refuse_another_job(self) -> None:
        with open(self._job_file, 'rb') as file:
            lines = map(json.loads, file)
            try:
                difference = self._other_settings(next(lines)) or self._other_input(lines)
            except (StopIteration, ValueError):
                difference = f'{self._job_file} is damaged.'
        if difference:
            raise UserError(
                f"The job in {self.path} can't be resumed like this. {difference} Give what it "
                'began with, or leave out --resume to start again.'
            )

    def _other_settings(self, earlier: JobSettings) -> str:
        return ' '.join(
            f'{name} was {_shown(earlier.get(name))}, and is now {_shown(value)}.'
            for name, value in self._settings.items()
            if earlier.get(name) != value
        )

    def _other_input(self, earlier: Iterator[list]) -> str:
        for then, now in zip_longest(earlier, self._stamps()):
            if then == now:
                continue
            if then and now and then[0] == now[0]:
                return f'The input {now[0]} has changed since.'
            if then and then[0] not in self._names.values():
                return f'{then[0]} was one of its inputs, and is not now.'
            return f'{(now or then)[0]} was not one of its inputs, or had another place among them.'
        return ''

    def _stamps(self) -> Iterator[list]:
        """Each input's name, with its size and date if it is a file."""
        for path, name in self._names.items():
            stamp: list = [name]
            with suppress(OSError):
                status = os.stat(path)
                stamp += [status.st_size, status.st_mtime_ns]
            yield stamp


def _shown(value: Any) -> str:
    if value is None or value is False or value == {}:
        return 'not given'
    return 'given' if value is True else str(value)
