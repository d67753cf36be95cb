"""Reading many image files: in threads, and only once among the ranks of a machine."""

import atexit
import hashlib
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from retina_plugin.progress import in_threads, progress
from retina_plugin.runtime.images.values import Size

_THREADS = 8
_TRIED = 16  # Jobs that are timed, from all along the list, to see whether threads would help.
_QUICK = 0.0003  # Seconds.
_CHUNK = 2048  # Files that a rank reads before it shares what it found.


class ImageFile(NamedTuple):
    """A path, and the size that the annotations give, which can settle an EXIF rotation."""

    path: str
    size: Size

    def stamp(self) -> int:
        """A 64-bit number that changes when the file does. It is 0 if there is no such file."""
        try:
            status = os.stat(self.path)
        except (OSError, ValueError):
            return 0
        facts = os.path.abspath(self.path), self.size, status.st_size, status.st_mtime_ns
        digest = hashlib.blake2b(ascii(facts).encode(), digest_size=8).digest()
        return int.from_bytes(digest, 'little')


def image_files(paths: Sequence[str] | np.ndarray, sizes: np.ndarray) -> list[ImageFile]:
    """From N paths and their (N, 2) widths and heights."""
    return [
        ImageFile(path, (width, height)) for path, (width, height) in zip(paths, sizes.tolist())
    ]


def read_all(what: str, read: Callable[..., Any], *columns: Sequence[ImageFile]) -> list[Any]:
    """`map(read, *columns)`, with a bar called `what`. `read` must give what JSON can hold."""
    jobs = list(zip(*columns))
    if int(os.environ.get('WORLD_SIZE', '1')) == 1:
        return _read(what, read, jobs)
    chunks = [jobs[start : start + _CHUNK] for start in range(0, len(jobs), _CHUNK)]
    # Each rank begins at another chunk, so that they read side by side.
    order = np.roll(np.arange(len(chunks)), -int(os.environ.get('RANK', '0')))
    found = {index: _read_or_share(what, read, chunks[index]) for index in order.tolist()}
    return [result for index in sorted(found) for result in found[index]]


def _read(what: str, read: Callable[..., Any], jobs: list[tuple[ImageFile, ...]]) -> list[Any]:
    """Threads hide a network disk's waits, and decode side by side. Quick jobs they slow down."""
    times = []
    first = {}
    for index in range(0, len(jobs), max(len(jobs) // _TRIED, _TRIED)):
        started = time.perf_counter()
        first[index] = read(*jobs[index])
        times.append(time.perf_counter() - started)

    def result_of(index: int) -> Any:
        return first[index] if index in first else read(*jobs[index])

    if times and statistics.median(times) > _QUICK:
        return list(in_threads(what, result_of, range(len(jobs)), _THREADS))
    return [result_of(index) for index in progress(what, range(len(jobs)))]


def _read_or_share(
    what: str, read: Callable[..., Any], jobs: list[tuple[ImageFile, ...]]
) -> list[Any]:
    """The first rank to ask does the reading, and leaves the results in a file until it exits.

    Labels are read before there is a process group, and a file needs no ranks to be in step.
    """
    stamps = [(file.path, file.stamp()) for files in jobs for file in files]
    key = hashlib.sha256(
        ascii((read.__name__, os.path.expanduser('~'), stamps)).encode()
    ).hexdigest()
    shared = Path(tempfile.gettempdir(), f'retina-{key[:32]}.json')
    lock = shared.with_suffix('.lock')
    with FileLock(lock):
        try:
            return json.loads(shared.read_bytes())
        except (FileNotFoundError, ValueError):  # No rank has read them, or it was killed.
            atexit.register(shared.unlink, missing_ok=True)
            atexit.register(lock.unlink, missing_ok=True)
            results = _read(what, read, jobs)
            shared.write_text(json.dumps(results))
            return results
