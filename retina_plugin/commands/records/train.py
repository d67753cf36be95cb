"""The options of `retina train`."""

from dataclasses import dataclass

from retina_plugin.choices import AUGMENTS, DEFAULT_CONFIG
from retina_plugin.commands.records.base import Command
from retina_plugin.config.options import Options
from retina_plugin.options import PATH, Kind, one_of, option, several, switch, whole

_RESUME = Kind(
    "True, or a checkpoint's path",
    lambda value: value if isinstance(value, bool) else PATH.clean(value),
    dict(nargs='?', const=True, metavar='CHECKPOINT'),
)


@dataclass(frozen=True)
class Train(Options, Command):
    """Train a detector.

    Ctrl-C saves a checkpoint to resume from, and then raises KeyboardInterrupt.
    """

    module = 'train'
    words = ('config',)

    config: str | None = option(
        f"A config's path or a shipped config's name. By default, {DEFAULT_CONFIG}.",
        PATH,
        positional=True,
    )
    epochs: int | None = option('How long to train. The schedule is stretched to fit.', whole())
    augment: str | None = option(
        'photo never turns images upside down, and aerial does.', one_of(AUGMENTS)
    )
    load_from: str | None = option(
        'Trained weights to start from: a file, a URL or a name such as torchvision-v2. With no '
        'config, their own network is trained.',
        PATH,
    )
    teacher: str | None = option(
        'A more accurate model.pth with the same classes, to learn from as well. It also labels '
        'any --data folder that has only images.',
        PATH,
        metavar='FILE',
    )
    resume: bool | str = option(
        'Carry on from this checkpoint or, given none, from the newest in the work folder.',
        _RESUME,
        False,
    )
    seed: int | None = option('Makes a run repeatable. By default, a random one.', whole(0))
    missing_labels: bool = switch(
        "Many objects have no box, so don't train on likely ones as background."
    )
    empty: tuple[str, ...] | None = option(
        'A folder of images with none of the classes in them, to learn from as background.',
        several(PATH, repeated=True),
        metavar='DIR',
    )
    amp: bool = switch('Train in mixed precision.')
    tensorboard: bool = switch('Log to TensorBoard as well.')
    auto_scale_lr: bool = switch(
        'Fit the learning rate to the total batch. The shipped configs do so already.'
    )
