"""Reading text files, and the numbers in them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from retina_plugin.data import limits
from retina_plugin.errors import UserError


@contextmanager
def open_text(path: str | os.PathLike[str], limit: int = limits.MAX_SMALL_FILE) -> Iterator[TextIO]:
    """Open a UTF-8 file. Raises UserError if it is not one, or is over `limit` bytes."""
    limits.refuse_large_file(path, limit)
    try:
        with open(path, encoding='utf-8-sig') as file:
            yield file
    except UnicodeDecodeError as error:
        raise UserError(f'{path} is not UTF-8 text. Save it again as UTF-8.') from error


def read_lines(path: str | os.PathLike[str]) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, each after its number."""
    with open_text(path) as file:
        return [(number, line.strip()) for number, line in enumerate(file, 1) if line.strip()]


def parse_number(text: str, where: str) -> float:
    """A number with a decimal point or a decimal comma.

    Raises:
        UserError: It is none, or its comma may separate thousands. The message starts with `where`.
    """
    try:
        return float(text)
    except ValueError:
        plain = text.strip().replace('\N{MINUS SIGN}', '-')
    whole, comma, rest = plain.lstrip('-').partition(',')
    if comma and len(rest) == 3 and len(whole) <= 3 and not whole.startswith('0'):
        raise UserError(
            f'{where}: the comma in {text!r} may mark decimals or thousands. '
            'Write numbers with a decimal point and no thousands separator.'
        )
    try:
        return float(plain.replace(',', '.'))
    except ValueError:
        raise UserError(f'{where}: {text!r} is not a number.') from None


def tidy_name(name: object) -> str:
    """A class name as text, with the spaces that nobody can see made regular."""
    return ' '.join(str(name).split())
