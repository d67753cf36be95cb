"""Progress, as a bar or as lines, which stays out of sight unless the work takes a while."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TextIO

from tqdm import tqdm

_FIRST_LINE = 2.0  # Seconds.
_BETWEEN_LINES = 30.0
_LINE = '{desc}: {n:,} of {total:,} ({percentage:.0f}%) in {elapsed}, {remaining} left{postfix}'
_LINE_WITHOUT_END = '{desc}: {n:,} in {elapsed}{postfix}'


class _Bar(tqdm):
    """A bar that leaves behind neither tqdm's watching thread nor its lock between processes."""

    monitor_interval = 0


_Bar.set_lock(threading.RLock())


class _Lines(_Bar):
    """Progress for a log file or a pipe: a whole line now and then, with nothing drawn over."""

    _next_line = _FIRST_LINE
    _said: float | None = None  # The count in the last line.

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.format_dict['elapsed'] >= self._next_line:
            self._say()

    def clear(self, nolock: bool = False) -> None:
        """There is no bar for a message to take off the screen."""

    def close(self) -> None:
        if not self.disable and self.leave and self._said not in (None, self.n):
            self._say()
        super().close()

    def _say(self) -> None:
        state = self.format_dict
        state['bar_format'] = _LINE if self.total else _LINE_WITHOUT_END
        print(self.format_meter(**state), file=self.fp, flush=True)
        self._said = self.n
        self._next_line = state['elapsed'] + _BETWEEN_LINES


def is_watched(stream: TextIO) -> bool:
    """Whether a person sees it as it is written, in a terminal or a notebook."""
    return stream.isatty() or type(stream).__module__.startswith('ipykernel.')


def progress(
    what: str,
    items: Iterable | None = None,
    total: int | None = None,
    hidden: bool = False,
    **style: Any,
) -> tqdm:
    """Count through `items`, or through calls of `update`, on the first rank's stderr."""
    as_bar = is_watched(sys.stderr)
    kind = _Bar if as_bar else _Lines
    return kind(
        items,
        desc=what,
        total=total,
        unit='',
        delay=2,
        miniters=1,
        mininterval=0.2,
        gui=not as_bar,  # tqdm then leaves all writing to the subclass.
        disable=hidden or os.environ.get('RANK', '0') != '0',
        **style,
    )


def in_threads(what: str, work: Callable, items: Sequence, threads: int) -> Iterator:
    """`map`, with a bar. It goes by batches, which keeps Ctrl-C and refusals prompt."""
    with ThreadPoolExecutor(threads) as pool, progress(what, total=len(items)) as bar:
        for start in range(0, len(items), 16 * threads):
            batch = items[start : start + 16 * threads]
            yield from pool.map(work, batch)
            bar.update(len(batch))
