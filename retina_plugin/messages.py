"""Wording that many messages share, and a command's warnings."""

import sys


def plural(number: int, noun: str) -> str:
    """The noun that goes with a number, such as 'image', 'images' or 'classes'."""
    if number == 1:
        return noun
    return f'{noun}es' if noun.endswith(('s', 'x')) else f'{noun}s'


def counted(number: int, noun: str) -> str:
    """Such as '1 image' or '1,200 boxes'."""
    return f'{number:,} {plural(number, noun)}'


def points(score: float) -> str:
    """An AP or AR from 0 to 1, as it is shown to people: out of 100. JSON keeps the fraction."""
    return f'{100 * score:.1f}'


def warn(text: str) -> None:
    """Tell whoever runs a command, without breaking its progress bar.

    A run that has a log file warns through MMEngine's logger instead.
    """
    bars = sys.modules.get('tqdm')  # No bar is on show unless it is loaded.
    write = bars.tqdm.write if bars else print
    write(f'warning: {text}', file=sys.stderr)
