"""The names that Label Studio gives to images, such as `0a1b2c3d-my_cat.jpg` for `my cat.jpg`."""

import re
from urllib.parse import unquote

# Eight hexadecimal digits that don't spell a date, as a camera's names often start with one.
_PREFIX = re.compile(r'((?!(19|20)\d\d[01]\d[0-3]\d)[0-9a-f]{8}(-|__))+(?=.)')


def as_uploaded(name: str) -> str:
    """A file's name as Django tidies it on upload."""
    return re.sub(r'[^-\w.]', '', name.strip().replace(' ', '_'))


def without_prefix(name: str) -> str | None:
    """What `as_uploaded` gives for the original of this file, or None if it has no such prefix."""
    prefix = _PREFIX.match(name)
    return as_uploaded(unquote(name[prefix.end() :])) if prefix else None
