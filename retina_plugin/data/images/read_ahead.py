"""Taking images' fingerprints in other processes, while this one trains.

A thread would fight the training loop for Python's lock, and be copied, holding locks of its own,
into each loader's worker. Nothing depends on the processes: what they have not done is done here.
"""

import json
import math
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import IO

import cv2
import numpy as np

from retina_plugin.data.images.fingerprints import (
    FINGERPRINT,
    fingerprint_of,
    is_remembered,
    remember,
)
from retina_plugin.data.images.reading import ImageFile

_WORTH_A_PROCESS = 200  # Files.
_CORES_A_PROCESS = 8  # The rest are the loader's. It takes several times as long over an image.
_MOST_PROCESSES = 16
_ONE_THREAD = dict(OMP_NUM_THREADS='1', OPENBLAS_NUM_THREADS='1', MKL_NUM_THREADS='1')


class ReadAhead:
    """Begins on these files at once. `finish` spares `fingerprints_of` those that are done."""

    def __init__(self, files: Sequence[ImageFile]) -> None:
        self._readers: list[tuple[subprocess.Popen, IO[bytes]]] = []
        if not files or (is_remembered(files[0]) and is_remembered(files[-1])):  # A resumed run.
            return
        by_cores = math.ceil((os.cpu_count() or 1) / _CORES_A_PROCESS)
        count = min(by_cores, len(files) // _WORTH_A_PROCESS, _MOST_PROCESSES)
        for first in range(count):
            self._start(files[first::count])

    def _start(self, files: Sequence[ImageFile]) -> None:
        results = tempfile.TemporaryFile()  # noqa: SIM115
        with tempfile.TemporaryFile() as listing:
            listing.write(json.dumps(files).encode())
            listing.seek(0)
            process = subprocess.Popen(
                [sys.executable, '-m', __name__],
                stdin=listing,
                stdout=results,
                stderr=subprocess.DEVNULL,
                env=os.environ | _ONE_THREAD | {'PYTHONPATH': os.pathsep.join(sys.path)},
            )
        self._readers.append((process, results))

    def finish(self) -> None:
        """End the processes, and take what they have found."""
        while self._readers:
            process, results = self._readers.pop()
            process.kill()
            process.wait()
            with results:
                results.seek(0)
                content = results.read()
            remember(np.frombuffer(content, FINGERPRINT, len(content) // FINGERPRINT.itemsize))


def _main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The run saves a checkpoint first.
    cv2.setNumThreads(1)
    parent = os.getppid()
    for path, (width, height) in json.load(sys.stdin):
        if os.getppid() != parent:  # The run has ended.
            return
        sys.stdout.buffer.write(fingerprint_of(ImageFile(path, (width, height))).tobytes())
        sys.stdout.buffer.flush()


if __name__ == '__main__':
    _main()
