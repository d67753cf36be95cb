"""Writing files: never half of one, and under a name that the system allows."""

import errno
import json
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from retina_plugin.errors import UserError

StrPath = str | os.PathLike[str]
_CANNOT_SYNC = errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES
_IN_USE = 5, 32  # Windows' codes for replacing a file that some program has open.
_LONGEST_NAME = 255  # Bytes, on the usual file systems.


def fitted(path: str, ending: str) -> str:
    """`path + ending`. A name that would be too long is cut, with a checksum to keep it apart."""
    name = os.path.basename(path)
    folder = path.removesuffix(name)
    room = _LONGEST_NAME - len(os.fsencode(ending))
    if len(os.fsencode(name)) <= room:
        return path + ending
    checksum = f'~{zlib.crc32(os.fsencode(name)):08x}'
    while len(os.fsencode(name + checksum)) > room:
        name = name[:-1]
    return folder + name + checksum + ending


@contextmanager
def writing(path: StrPath) -> Iterator[None]:
    """Turn the system's refusal to write, as on a full disk, into a UserError that names `path`."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch.save reports a failed write as a RuntimeError raised while handling the OSError.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        advice = 'Choose another folder.'
        if cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            advice = 'Free some space or choose another folder.'
        elif _is_in_use(cause):
            advice = 'Close any program that has it open.'
        raise UserError(
            f'Could not write {path}: {cause.strerror or cause}. Earlier files are untouched. '
            f'{advice}'
        ) from error


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Open one of many small files, where waiting for the disk after each would be slow."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, 'wb') as file:
            yield file


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Give a file that replaces `path` once the block has ended and its bytes are on disk.

    Raises:
        UserError: It could not be written. What was at `path` is untouched.
    """
    path = Path(path)
    partial = path.with_name(fitted(f'.{path.name}', f'.{os.getpid()}.tmp'))
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, 'wb') as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            _replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    try:  # The rename itself lasts only once the folder is synced.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:  # Windows and some shared mounts have no such call.
            raise UserError(f'{path} may not have reached the disk: {error.strerror}.') from error


def _is_in_use(error: OSError) -> bool:
    return getattr(error, 'winerror', None) in _IN_USE


def _replace(partial: Path, path: Path) -> None:
    for pause in (0.1, 0.4, 1.5):  # A virus scanner or a sync client soon lets go.
        try:
            return os.replace(partial, path)
        except OSError as error:
            if not _is_in_use(error):
                raise
        time.sleep(pause)
    os.replace(partial, path)


def write_json(path: StrPath, value: Any) -> None:
    """Write `value` as UTF-8 JSON, whole or not at all."""
    with atomic_write(path) as file:
        file.write(json.dumps(value, indent=2, ensure_ascii=False).encode() + b'\n')
