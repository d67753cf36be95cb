"""Taking images' fingerprints in another process, while this one trains.

A thread would fight the training loop for Python's lock, and be copied, holding locks of its own,
into each loader's worker. Nothing depends on the process: what it has not done is done here.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence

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
_ONE_THREAD = dict(OMP_NUM_THREADS='1', OPENBLAS_NUM_THREADS='1', MKL_NUM_THREADS='1')


class ReadAhead:
    """Begins on these files at once. `finish` spares `fingerprints_of` those that are done."""

    def __init__(self, files: Sequence[ImageFile]) -> None:
        self._process: subprocess.Popen | None = None
        if len(files) < _WORTH_A_PROCESS or is_remembered(files[0]) and is_remembered(files[-1]):
            return
        self._results = tempfile.TemporaryFile()  # noqa: SIM115
        environment = os.environ | _ONE_THREAD | {'PYTHONPATH': os.pathsep.join(sys.path)}
        with tempfile.TemporaryFile() as listing:
            listing.write(json.dumps(files).encode())
            listing.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, '-m', __name__],
                stdin=listing,
                stdout=self._results,
                stderr=subprocess.DEVNULL,
                env=environment,
            )
        weakref.finalize(self, self._process.kill)

    def finish(self) -> None:
        """End the process, and take what it has found."""
        if self._process is None:
            return
        self._process.kill()
        self._process.wait()
        self._process = None
        with self._results as results:
            results.seek(0)
            content = results.read()
        remember(np.frombuffer(content, FINGERPRINT, len(content) // FINGERPRINT.itemsize))


def _main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The run saves a checkpoint first.
    cv2.setNumThreads(1)
    parent = os.getppid()
    for path, (width, height) in json.load(sys.stdin):
        if os.getppid() != parent:  # The run was killed.
            return
        sys.stdout.buffer.write(fingerprint_of(ImageFile(path, (width, height))).tobytes())
        sys.stdout.buffer.flush()


if __name__ == '__main__':
    _main()
