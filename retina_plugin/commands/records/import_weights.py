"""The options of `retina import`."""

import os
from dataclasses import dataclass

from retina_plugin.choices import MAKERS, PUBLIC_MODELS
from retina_plugin.commands.records.base import Command
from retina_plugin.options import PATH, Kind, argument, one_of, option

_NAMES = Kind(
    'a text file, or a list of names',
    lambda names: PATH.clean(names) if isinstance(names, str | os.PathLike) else list(names),
    dict(metavar='NAMES.txt'),
)


@dataclass(frozen=True)
class Import(Command):
    """Turn a RetinaNet from torchvision, DeepForest or MMDetection into a model.pth.

    It is refused if it is no such RetinaNet, or if the classes are unknown or don't fit.
    """

    module = 'import_weights'
    words = ('source',)

    source: str = argument(f'A checkpoint, a URL, or one of: {", ".join(PUBLIC_MODELS)}.', PATH)
    out: str = argument('The file to write.', PATH, metavar='model.pth')
    classes: str | list[str] | None = option(
        "A text file with each output's class on a line of its own. A call takes a list too.",
        _NAMES,
    )
    config: str | None = option("The network's config, if the file does not show it.", PATH)
    made_with: str | None = option(
        'How a torchvision network was built, if the file does not show it.',
        one_of(list(MAKERS)),
    )
