"""The options of `retina tool`."""

from collections.abc import Sequence
from dataclasses import dataclass

from retina_plugin.commands.records.base import Command
from retina_plugin.options import NAME, Kind, option, several

_WORD = Kind('a word', str, {})


@dataclass(frozen=True)
class Tool(Command):
    """Run one of MMDetection's own tools, such as browse_dataset, with the plugin loaded.

    The tool prints and writes what it would by itself.
    """

    module = 'tool'
    words = ('name', 'arguments')
    passes_words_on = True

    name: str | None = option('The tool. With none, they are listed.', NAME, positional=True)
    arguments: Sequence[str] | None = option(
        "The tool's own, such as --help. A config may be given by its name, as to `retina train`.",
        several(_WORD),
        positional=True,
    )
