"""CSV whose text stays text in a spreadsheet, and reads back as it was."""

import csv
import io
from collections.abc import Sequence
from typing import Any


def csv_line(cells: Sequence[Any]) -> bytes:
    """One row in UTF-8."""
    cells = [_guarded(cell) if isinstance(cell, str) else cell for cell in cells]
    line = io.StringIO()
    # Quoted text stays one cell where a spreadsheet splits at semicolons.
    csv.writer(line, quoting=csv.QUOTE_NONNUMERIC).writerow(cells)
    return line.getvalue().encode(errors='backslashreplace')


def unguarded(cell: str) -> str:
    """The text that `csv_line` was given for a cell."""
    return cell.removeprefix("'") if _needs_guard(cell) else cell


def _guarded(text: str) -> str:
    return f"'{text}" if _needs_guard(text) else text


def _needs_guard(text: str) -> bool:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.

    Text that has such apostrophes of its own gets one more, so that reading can take one away.
    """
    rest = text.lstrip("'")
    return rest.startswith(('\t', '\r')) or rest.lstrip().startswith(('=', '+', '-', '@'))
