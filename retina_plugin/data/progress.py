"""A progress bar that stays out of sight unless the work takes a while."""

import os
import sys
from collections.abc import Iterable

from tqdm import tqdm


def progress(what: str, items: Iterable | None = None, total: int | None = None) -> tqdm:
    """Count through `items`, or through calls of `update`, on the first rank's stderr."""
    return tqdm(
        items,
        desc=what,
        total=total,
        unit='',
        delay=2,
        mininterval=0.2 if sys.stderr.isatty() else 5,
        disable=os.environ.get('RANK', '0') != '0',
    )
