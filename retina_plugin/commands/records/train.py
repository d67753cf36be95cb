"""The options of `retina train`."""

from dataclasses import dataclass

from retina_plugin.choices import RECIPES
from retina_plugin.commands.records.base import Command
from retina_plugin.config.options import TrainingOptions
from retina_plugin.options import PATH, option


@dataclass(frozen=True)
class Train(TrainingOptions, Command):
    """Train a detector.

    Ctrl-C saves a checkpoint to resume from, and then raises KeyboardInterrupt.
    """

    module = 'train'
    words = ('config',)

    config: str | None = option(
        f"A recipe ({', '.join(RECIPES)}), a shipped config's name or a config's path.",
        PATH,
        positional=True,
    )
