"""The options of `retina doctor`."""

from dataclasses import dataclass

from retina_plugin.commands.records.base import Command
from retina_plugin.options import switch


@dataclass(frozen=True)
class Doctor(Command):
    """Report versions and devices, and check and time what would train on them.

    The result's `ok` says whether everything agreed. Nothing is downloaded or written.
    """

    module = 'doctor'

    json: bool = switch('Print JSON in place of text.', in_python=False)
