"""Writing a config out as people write one."""

import keyword
from typing import Any

from mmengine import Config

_WIDTH = 80  # Of a value that stays on one line, with its indent.
_INDENT = ' ' * 4


class QuickConfig(Config):
    """A config that prints at once. Stock runs yapf for each of a run's four dumps of it."""

    @property
    def pretty_text(self) -> str:
        settings = sorted(self.to_dict().items())
        return ''.join(f'{name} = {_as_code(value, "")}\n' for name, value in settings)


def _as_code(value: Any, indent: str) -> str:
    inner = indent + _INDENT
    if isinstance(value, dict) and all(map(_is_name, value)):
        opening, closing = 'dict(', ')'
        items = [f'{key}={_as_code(item, inner)}' for key, item in value.items()]
    elif isinstance(value, dict):
        opening, closing = '{', '}'
        items = [f'{key!r}: {_as_code(item, inner)}' for key, item in value.items()]
    elif isinstance(value, list):
        opening, closing = '[', ']'
        items = [_as_code(item, inner) for item in value]
    else:
        return repr(value)
    line = opening + ', '.join(items) + closing
    if len(indent + line) <= _WIDTH:
        return line
    lines = ''.join(f'{inner}{item},\n' for item in items)
    return f'{opening}\n{lines}{indent}{closing}'


def _is_name(key: Any) -> bool:
    """Python normalises a name that is not ASCII, so such a key stays in quotes."""
    is_identifier = isinstance(key, str) and key.isascii() and key.isidentifier()
    return is_identifier and not keyword.iskeyword(key)
