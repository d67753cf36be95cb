"""A Python call for each command."""

import inspect
from collections.abc import Callable
from typing import Any

from retina_plugin.commands.records import RECORDS
from retina_plugin.commands.records.base import Command


def call_for(record: type[Command], name: str) -> Callable[..., Any]:
    """A function that runs the command, with a parameter and a line of help for each option."""

    def call(*args: Any, **keywords: Any) -> Any:
        return record.of_call(*args, **keywords).call()

    paragraphs = [
        inspect.cleandoc(record.__doc__ or ''),
        f'This is `retina {record.__name__.lower()}`.',
        record.described(),
        'Raises:\n    UserError: The message says what to put right.',
    ]
    call.__name__ = call.__qualname__ = name
    call.__doc__ = '\n\n'.join(paragraphs)
    call.__signature__ = record.signature()  # type: ignore[attr-defined]
    return call


check = call_for(RECORDS['check'], 'check')
train = call_for(RECORDS['train'], 'train')
evaluate = call_for(RECORDS['test'], 'evaluate')
save_predictions = call_for(RECORDS['predict'], 'save_predictions')
export = call_for(RECORDS['export'], 'export')
import_weights = call_for(RECORDS['import'], 'import_weights')
doctor = call_for(RECORDS['doctor'], 'doctor')
analyze = call_for(RECORDS['analyze'], 'analyze')
benchmark = call_for(RECORDS['benchmark'], 'benchmark')
tool = call_for(RECORDS['tool'], 'tool')
