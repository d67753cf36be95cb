"""What every command is: a record of options that can be run."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from types import ModuleType
from typing import Any, ClassVar

from retina_plugin.compat import installation
from retina_plugin.errors import as_user_errors
from retina_plugin.options import Record


class Command(Record):
    """The first paragraph of a subclass's docstring is the command's help. A call's has all of it.

    Attributes:
        module: The file in `commands/` that does the work. Its `run` takes the record and gives
            the result, and its `main`, if it has one, gives the exit status.
        words: The fields that the command line takes by position.
        passes_words_on: All words after the first are another program's, even flags.
    """

    module: ClassVar[str]
    words: ClassVar[tuple[str, ...]] = ()
    passes_words_on: ClassVar[bool] = False

    @classmethod
    def purpose(cls) -> str:
        """What the command does, in a sentence or two."""
        return inspect.cleandoc(cls.__doc__ or '').partition('\n\n')[0]

    @classmethod
    def spelt(cls, name: str) -> str:
        is_word = name in cls.words and not cls.options()[name].flags
        return name if is_word else super().spelt(name)

    @property
    def needs_mmdetection(self) -> bool:
        """Whether the work needs MMDetection, which takes seconds to import."""
        return True

    def run(self) -> Any:
        """Do the work."""
        return self._implementation().run(self)

    def call(self) -> Any:
        """Run, raising UserError for a user's mistake, and leave the process as it was found."""
        with as_user_errors(), self._session():
            return self.run()

    def main(self) -> int:
        """Run for the command line, and give the exit status."""
        if own_main := getattr(self._implementation(), 'main', None):
            return own_main(self)
        print(self.call())
        return 0

    def _implementation(self) -> ModuleType:
        installation.check()
        return import_module(f'retina_plugin.commands.{self.module}')

    def _session(self) -> AbstractContextManager:
        if not self.needs_mmdetection:
            return nullcontext()
        installation.check()
        from retina_plugin.commands.session import mmdetection_session

        return mmdetection_session()
