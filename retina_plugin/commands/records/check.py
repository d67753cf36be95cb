"""The options of `retina check`."""

from dataclasses import dataclass

from retina_plugin.choices import DEFAULT_CONFIG
from retina_plugin.commands.records.base import Command
from retina_plugin.commands.records.train import Train
from retina_plugin.config.options import DATA, Data
from retina_plugin.options import PATH, as_in, option, switch, whole


@dataclass(frozen=True)
class Check(Data, Command):
    """Read data as training would. Report what is wrong with it, and how well a config suits it.

    Data that can be read but not trained on raises nothing: see the result's `can_train`.
    """

    module = 'check'
    words = ('data',)

    data: tuple[str, ...] | None = option(
        Data.options()['data'].help, DATA, positional=True, flags=['--data']
    )
    config: str = option('Whose input size, anchors and augmentation to try.', PATH, DEFAULT_CONFIG)
    image_size: int | None = as_in(Train, 'image_size')
    tile: int | None = as_in(Train, 'tile')
    bands: tuple[int, ...] | None = as_in(Train, 'bands')
    sample: int = option('Match anchors on at most this many training images.', whole(), 1000)
    report: str | None = option('Also write index.html in this folder.', PATH, metavar='DIR')
    sheet: str | None = option(
        'Also draw augmented training samples with their boxes, if training can go ahead.',
        PATH,
        metavar='FILE.jpg',
    )
    json: bool = switch('Print JSON in place of text.', in_python=False)
