"""Keeping two processes from working in one folder at once."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout


def locked(path: Path, wait: bool) -> ExitStack:
    """Hold a lock until the result is closed or the process dies.

    Raises:
        filelock.Timeout: Another process holds it, and we don't `wait`.
    """
    held = ExitStack()
    try:
        # A soft lock would outlive a killed job, and refuse it when it comes back on another node.
        settings: Any = dict(timeout=-1 if wait else 0, thread_local=False, fallback_to_soft=False)
        held.enter_context(FileLock(path, **settings))
    except Timeout:
        raise
    except (NotImplementedError, OSError):
        pass  # Some clusters' file systems have no locks, and the work must still run there.
    return held
