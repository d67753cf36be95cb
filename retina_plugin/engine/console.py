"""A short console, and a log file that gets everything."""

import errno
import logging
import re
import sys

from retina_plugin.progress import is_watched

NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LOG_FILE_ONLY = re.compile(
    r'\s*(-+\nSystem environment|Config:\n|Hooks will be executed|Distributed training is not used'
    r'|Exp name:|paramwise_options|\S+ is skipped since its requires_grad|Saving checkpoint at'
    r'|load model from:|Loads checkpoint by|"(FileClient|HardDiskBackend)"'
    r'|Schedule fitted to the run|(Epoch|Iter)\((train|val|test)\))'
)
_STEP_LINE = re.compile(r'(Epoch|Iter)\((train|val|test)\).* eta: ')


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = record.getMessage()
        return text if record.levelno < logging.WARNING else f'{record.levelname.lower()}: {text}'


def shorten_console(logger: logging.Logger) -> None:
    """Keep set-up details and time stamps off the console.

    Someone who watches gets a progress bar. A pipe or a file gets MMEngine's line for each logged
    step instead.
    """
    for handler in logger.handlers:
        if isinstance(handler, logging.FileHandler):
            continue
        stream = getattr(handler, 'stream', sys.stdout)
        handler.setFormatter(_Plain())
        handler.addFilter(_is_for_people if is_watched(stream) else _is_for_pipes)
        _quieten_failures(handler)


def guard_log_file(logger: logging.Logger) -> None:
    """Write it in UTF-8, whatever the system's code page, and let a full disk end the run."""
    for handler in logger.handlers:
        if isinstance(handler, logging.FileHandler) and handler.stream:
            handler.stream.reconfigure(encoding='utf-8', errors='backslashreplace')
            _quieten_failures(handler)


def _quieten_failures(handler: logging.Handler) -> None:
    """`logging` would print a traceback for each line that it can't write, and carry on."""

    def handle_error(record: logging.LogRecord) -> None:
        error = sys.exc_info()[1]
        if isinstance(error, OSError) and error.errno in NO_SPACE:
            raise error
        if not isinstance(error, BrokenPipeError):  # As after `| head`. The log file has the line.
            logging.Handler.handleError(handler, record)

    handler.handleError = handle_error  # type: ignore[method-assign]


def _is_for_people(record: logging.LogRecord) -> bool:
    return not _LOG_FILE_ONLY.match(record.getMessage())


def _is_for_pipes(record: logging.LogRecord) -> bool:
    return _is_for_people(record) or bool(_STEP_LINE.match(record.getMessage()))
