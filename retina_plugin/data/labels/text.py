"""Reading text files, and the numbers in them."""

import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from retina_plugin import limits
from retina_plugin.errors import UserError

MODEL_LABELLED = 'model_labelled'  # The key or tag by which `retina predict` marks its labels.

_AMBIGUOUS = re.compile(r'-?[1-9]\d{0,2},\d{3}')  # 1,234
_TWO_MARKS = re.compile(r'-?\d{1,3}(,\d{3}\.|\.\d{3},)\d+')  # 1,234.5 or 1.234,5
_SPACED = re.compile(r'-?\d{1,3}\s\d{3}([.,]\d+)?')  # 1 234,5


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


def read_json(
    path: str | os.PathLike[str],
    object_hook: Callable | None = None,
    shorten: Callable[[str], str] | None = None,
) -> Any:
    """The content of a file that describes a whole split. Raises UserError if it is not JSON.

    Args:
        shorten: Cuts from the text what need not be parsed.
    """
    with open_text(path, limits.MAX_DATA_SET_FILE) as file:
        try:
            text = shorten(file.read()) if shorten else file.read()
            return json.loads(text, object_hook=object_hook)
        except (json.JSONDecodeError, RecursionError) as error:
            if shorten:  # The message must give the file's own line.
                return read_json(path, object_hook)
            raise UserError(f'{path} is not valid JSON: {error}.') from None
        except MemoryError:
            raise UserError(f'{path} is too large for the memory here. Split the data.') from None


def read_xml(file: str | os.PathLike[str], limit: int = limits.MAX_SMALL_FILE) -> Element:
    """Its root, with tags in lower case and no namespace. Raises UserError if it is not XML."""
    limits.refuse_large_file(file, limit)
    try:
        root = ElementTree.parse(file).getroot()
    except DefusedXmlException:
        raise UserError(f'{file} declares XML entities, which are refused. Remove them.') from None
    except (ValueError, LookupError):
        raise UserError(
            f'{file} declares an encoding that cannot be read. Save it again as UTF-8, with '
            'encoding="UTF-8" in its first line.'
        ) from None
    except ParseError as error:
        with open_text(file, limit) as text:
            text.read()  # If it is not UTF-8, that is the plainer message.
        raise UserError(f'{file} is not valid XML: {error}.') from None
    for element in root.iter():
        element.tag = element.tag.rpartition('}')[2].lower()
    return root


def parse_number(text: str, where: str, decimal_comma: bool = False) -> float:
    """A number with a decimal point or a decimal comma.

    Args:
        text: The number.
        where: The file and line, for an error.
        decimal_comma: A lone comma is known not to separate thousands.

    Raises:
        UserError: It is not a number, or could be either of two.
    """
    try:
        return float(text)
    except ValueError:
        plain = ''.join(text.split()) if _SPACED.fullmatch(text) else text.strip()
        plain = plain.replace('\N{MINUS SIGN}', '-')
    if _TWO_MARKS.fullmatch(plain):
        plain = plain.replace(min(',.', key=plain.index), '')
    elif not decimal_comma and _AMBIGUOUS.fullmatch(plain):
        raise UserError(
            f'{where}: the comma in {text!r} may mark decimals or thousands. '
            'Write numbers with a decimal point and no thousands separator.'
        )
    try:
        return float(plain.replace(',', '.'))
    except ValueError:
        raise UserError(f'{where}: {text[:80]!r} is not a number.') from None


def json_number(value: Any) -> float:
    """A number in JSON, which may be text. Raises TypeError, ValueError or OverflowError."""
    if type(value) is float:
        return value
    if value is None:  # What JavaScript and pandas write for NaN.
        return float('nan')
    return parse_number(value, '') if isinstance(value, str) else float(value)


def parse_flag(text: str, where: str) -> bool:
    """Yes or no, as tools write them. Empty is no. Raises UserError for anything else."""
    if text.lower() in ('1', '1.0', 'true', 'yes'):
        return True
    if text.lower() in ('', '0', '0.0', 'false', 'no', 'unspecified'):
        return False
    raise UserError(f'{where}: expected 0 or 1, not {text[:80]!r}.')


def tidy_name(name: object) -> str:
    """A class name as text, with the differences that nobody can see made regular."""
    return ' '.join(unicodedata.normalize('NFC', str(name)).replace('\0', '').split())
