"""Keeping two jobs out of one folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from retina_plugin.errors import UserError
from retina_plugin.locks import locked


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Keep other jobs out of the folder. If it is new and stays empty, it is removed.

    Raises:
        UserError: Another job is running in it.
    """
    is_new = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    lock_file = out / '.retina-predict.lock'
    try:
        lock = locked(lock_file, wait=False)
    except Timeout:
        raise UserError(
            f'Another `retina predict` is running in {out}. Wait for it, or give another --out.'
        ) from None
    try:
        with lock:
            try:
                yield
            finally:
                with suppress(OSError):  # On Windows, releasing the lock removes it.
                    lock_file.unlink()
    finally:
        if is_new:
            with suppress(OSError):
                out.rmdir()
