"""The options of `retina analyze`."""

from dataclasses import dataclass

from retina_plugin.commands.records.base import Command
from retina_plugin.config.options import Data, Options
from retina_plugin.options import NAME, PATH, argument, as_in, option, whole


@dataclass(frozen=True)
class Analyze(Data, Command):
    """Draw the focal loss paper's figures for a trained model and its data.

    The result's `values` are those of `analysis.json`.
    """

    module = 'analyze'
    words = ('checkpoint',)

    checkpoint: str = argument('A model.pth, or with a config any checkpoint.', PATH)
    config: str | None = as_in(Options, 'config')
    split: str = option('The split to read.', NAME, 'val')
    max_images: int = option('Read at most this many images, evenly spread.', whole(), 500)
    device: str | None = as_in(Options, 'device')
    out: str = option('Where the figures go.', PATH, 'work_dirs/analysis', metavar='DIR')
