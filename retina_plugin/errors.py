"""The errors that commands print without a traceback."""

import difflib
import errno
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_UNKNOWN_KEY = re.compile(r"(\w+)\.__init__\(\) got an unexpected keyword argument ('.*?')")
# CUDA, cuDNN and cuBLAS take memory apart from torch's allocator, and fail with a RuntimeError.
# The last is what torch raises when none of a convolution's algorithms has room for its workspace.
_FULL_CARD = re.compile(r'CUDA.*out of memory|_ALLOC(ATION)?_FAILED|unable to find an engine')


class UserError(ValueError):
    """Something the user can put right. The message names the cause and the fix."""


class Stopped(KeyboardInterrupt):
    """Training saved a checkpoint and stopped. `status` is 128 plus the signal's number."""

    def __init__(self, status: int) -> None:
        super().__init__('Training was stopped, and can be resumed.')
        self.status = status


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the name that was probably meant, or '' if none is close."""
    close = difflib.get_close_matches(word, sorted(known), n=1)
    return f' Did you mean {close[0]!r}?' if close else ''


def may_be_out_of_memory(error: BaseException) -> bool:
    """Whether a GPU raises this when it is full, so that a smaller batch is worth trying."""
    if type(error).__name__ == 'OutOfMemoryError':
        return True
    return isinstance(error, RuntimeError) and bool(_FULL_CARD.search(str(error)))


@contextmanager
def as_user_errors() -> Iterator[None]:
    """Raise a UserError in place of a library's error that the user can put right."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            what = f', so {error.filename} could not be written' if error.filename else ''
            raise UserError(f'The disk is full{what}. Free some space, or use another.') from error
        if isinstance(error, MemoryError):
            message = 'The computer ran out of memory. Use smaller files, or a smaller batch.'
            raise UserError(message) from error
        if isinstance(error, OSError) and error.filename:
            raise UserError(str(error)) from error
        if type(error).__name__ == 'OutOfMemoryError':
            message = 'The GPU ran out of memory. Lower --batch-size or --image-size.'
            raise UserError(message) from error
        if isinstance(error, TypeError) and (unknown := _UNKNOWN_KEY.search(str(error))):
            message = f'{unknown[1]} has no setting {unknown[2]}. Check the config and flags.'
            raise UserError(message) from error
        cause = error.__cause__  # MMEngine wraps its own errors around ours.
        while cause is not None and not isinstance(cause, UserError):
            cause = cause.__cause__
        if cause is None:
            raise
        raise cause from None
