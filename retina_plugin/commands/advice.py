"""What to try after a training run."""

import shlex
from pathlib import Path

from mmengine import Config
from mmengine.runner import Runner

from retina_plugin.choices import (
    ACCURATE_CONFIG,
    DEFAULT_CONFIG,
    FAST_CONFIG,
    LITE_CONFIG,
    PLUS_CONFIG,
    RESNET_PHOTO_CONFIG,
    WINDOWS_CONFIG,
)
from retina_plugin.commands.records.train import Train
from retina_plugin.config.lookup import dicts_in, type_name
from retina_plugin.config.options import flag_words

_FEW_STEPS = 500
_FEW_IMAGES = 50
# The options that describe the data, and so suit any recipe.
_ABOUT_THE_DATA = ('image_size', 'tile', 'bands', 'augment', 'missing_labels', 'empty')


def next_commands(cfg: Config, options: Train, model: str) -> list[str]:
    """Lines that show how to score and use the model, and how to train another recipe."""
    test = [model, *options.data_flags()] if options.data else [str(options.config), model]
    return [
        f'Next:  retina test {shlex.join(test)}',
        f'       retina predict {shlex.quote(model)} NEW_IMAGES --out found',
        *_other_recipes(cfg, options, model),
    ]


def likely_causes(runner: Runner) -> list[str]:
    """Why a run may have learned nothing, with those first that it shows signs of."""
    causes = []
    if runner.iter < _FEW_STEPS:
        causes.append(f'It trained for only {runner.iter} steps. Raise --epochs.')
    parts = dicts_in(runner.cfg.model)
    is_pretrained = any(type_name(part) == 'Pretrained' or part.get('pretrained') for part in parts)
    if not is_pretrained and not runner.cfg.get('load_from'):
        causes.append('It started from random weights. Use --load-from, or the default config.')
    images = len(runner.train_dataloader.dataset)
    if images < _FEW_IMAGES:
        causes.append(f'An epoch has only {images} images. Label more.')
    return [
        *causes,
        'The boxes are misread or misplaced. Look at them: retina check DATA --report report',
        'The objects are too small at this image size. Raise --image-size, or use --tile.',
        'The learning rate does not suit, if the loss in curves.png does not fall.',
    ]


def _other_recipes(cfg: Config, options: Train, model: str) -> list[str]:
    """After a recipe for photographs, the commands for a faster and a more accurate one."""
    if not options.data:
        return []
    data = options.data_flags()
    for name in _ABOUT_THE_DATA:
        if value := getattr(options, name):
            data += flag_words(name, value)

    recipe = Path(cfg.filename or '').stem
    commands = {}
    if recipe in (DEFAULT_CONFIG, ACCURATE_CONFIG, WINDOWS_CONFIG, PLUS_CONFIG):
        commands['For faster predictions'] = ['fast', *data, '--teacher', model]
        if recipe != ACCURATE_CONFIG:
            commands['For higher AP, with a GPU'] = ['accurate', *data]
    elif recipe in (FAST_CONFIG, LITE_CONFIG, RESNET_PHOTO_CONFIG) and not options.teacher:
        commands['For higher AP, more slowly'] = ['default', *data]
    return [f'{why}: retina train {shlex.join(words)}' for why, words in commands.items()]
