"""A short console. The log file still gets everything."""

import logging
import pprint
import re

from mmengine import Config

_LOG_FILE_ONLY = re.compile(
    r'\s*(-+\nSystem environment|Config:\n|Hooks will be executed|Distributed training is not used'
    r'|Exp name:|paramwise_options|\S+ is skipped since its requires_grad|Saving checkpoint at'
    r'|load model from:|Loads checkpoint by|"(FileClient|HardDiskBackend)"'
    r'|Schedule fitted to the run|(Epoch|Iter)\((train|val|test)\))'
)


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = record.getMessage()
        return text if record.levelno < logging.WARNING else f'{record.levelname.lower()}: {text}'


def shorten_console(logger: logging.Logger) -> None:
    """Keep set-up details, time stamps and each step's figures off the console."""
    for handler in logger.handlers:
        if not isinstance(handler, logging.FileHandler):
            handler.setFormatter(_Plain())
            handler.addFilter(lambda record: not _LOG_FILE_ONLY.match(record.getMessage()))


class QuickConfig(Config):
    """A config that prints at once. Stock runs yapf for each of a run's four dumps of it."""

    @property
    def pretty_text(self) -> str:
        return ''.join(
            f'{name} = \\\n{pprint.pformat(value, width=100, compact=True, sort_dicts=False)}\n'
            if isinstance(value, dict | list) and len(repr(value)) > 70
            else f'{name} = {value!r}\n'
            for name, value in sorted(self.to_dict().items())
        )
