"""Fitting a recipe to the data, by `auto_epochs`, `auto_window` and `auto_views`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from mmengine import Config

from retina_plugin.config import flags, schedule
from retina_plugin.config.extra_views import describe_unseen, fit_views
from retina_plugin.config.lookup import datasets_of
from retina_plugin.config.overrides import key_paths, names_in
from retina_plugin.config.resizing import apply_image_size
from retina_plugin.config.tiling import is_size_given, random_views, whole_cells
from retina_plugin.data.labels.records import Split
from retina_plugin.data.samples.measures import objects_in, splits_of
from retina_plugin.data.samples.windows import count_windows
from retina_plugin.errors import UserError
from retina_plugin.messages import plural
from retina_plugin.runtime.images.input import Input
from retina_plugin.runtime.images.resizing import ResizeRule

_STEPS_BETWEEN_SAVES = 100
# A window is this much wider than any class's larger objects, unless `auto_window` is a number.
_ROOM = 1.25
_SMALLEST = 32  # Pixels. Images are not shrunk so far that their smaller objects fall below this.


@dataclass(frozen=True)
class AutoEpochs:
    """A run on n images lasts `epochs * (images / n) ** power` epochs, and at least `least`.

    So more data gets more steps, though fewer passes over it. It is validated about `validations`
    times, whatever its length. A `max_epochs` other than `epochs` is the user's choice, and stays.
    """

    epochs: int
    images: int
    power: float = 0.6
    least: int = 4
    validations: int = 4

    def epochs_for(self, images: int) -> int:
        return max(round(self.epochs * (self.images / images) ** self.power), self.least)


def fit_to_data(
    cfg: Config,
    chosen: Input,
    overrides: Mapping[str, Any],
    epochs_given: bool,
    earlier: Input | None = None,
    resumed: Input | None = None,
) -> list[str]:
    """Apply these settings, and say what was chosen. What the `overrides` set stays as it is.

    Args:
        earlier, resumed: As for `fit_views`.

    Raises:
        UserError: `auto_epochs` is not a dict of `AutoEpochs`' fields.
    """
    datasets = datasets_of(cfg, 'train')
    splits = splits_of(datasets)
    said: list[str | None] = []
    if len(splits) == len(datasets):
        said.append(fit_window(cfg, splits, chosen, overrides))
        said += fit_views(cfg, splits, is_size_given(chosen, overrides), earlier, resumed)
        said.append(describe_unseen(cfg, splits))
        if cfg.get('auto_epochs') and 'max_epochs' in cfg.train_cfg:
            said.append(_fit_epochs(cfg, splits, chosen.tile, overrides, epochs_given))
        if cfg.get('auto_epochs') or cfg.get('auto_window'):  # So the saved config repeats the run.
            cfg.auto_epochs = None
            cfg.auto_window = False
    backbone = cfg.model.get('backbone') or {}
    views = random_views(cfg)
    if views and backbone.get('window') and not _sets(overrides, 'model', 'backbone', 'window'):
        backbone['window'] = whole_cells(views[0]['crop_size'])  # The size that it is trained at.
    return [sentence for sentence in said if sentence]


def _sets(overrides: Mapping[str, Any], *keys: str) -> bool:
    return any(path[: len(keys)] == [*keys] for path in key_paths(overrides))


def _fit_epochs(
    cfg: Config, splits: list[Split], tile: int | None, overrides: Mapping[str, Any], given: bool
) -> str | None:
    samples = sum(
        count_windows(split.images.size, tile) if tile else len(split) for split in splits
    )
    try:
        rule = AutoEpochs(**cfg.auto_epochs)
        chosen = rule.epochs_for(samples)
    except (ArithmeticError, TypeError) as error:
        raise UserError(f'auto_epochs cannot be {cfg.auto_epochs!r}: {error}') from None
    sentence = None
    loop = cfg.train_cfg
    ends = {scheduler.get('end') for scheduler in schedule.as_list(cfg.get('param_scheduler'))}
    given_by_key = _sets(overrides, 'train_cfg', 'max_epochs')
    if loop.max_epochs == rule.epochs and not given and not given_by_key:
        flags.apply_epochs(cfg, chosen)
        what = plural(samples, 'tile' if tile else 'training image')
        sentence = (
            f'{chosen} epochs were chosen for {samples:,} {what}. --epochs sets another number.'
        )
    elif rule.epochs in ends and not given and not _sets(overrides, 'param_scheduler'):
        wanted = loop.max_epochs
        loop.max_epochs = rule.epochs  # The schedule is the recipe's.
        flags.apply_epochs(cfg, wanted)
    if loop.get('val_interval', 1) == 1 and not _sets(overrides, 'train_cfg', 'val_interval'):
        loop.val_interval = math.ceil(loop.max_epochs / rule.validations)
    saving = (cfg.get('default_hooks') or {}).get('checkpoint') or {}
    every_epoch = saving.get('interval') == 1 and saving.get('by_epoch', True)
    if every_epoch and not _sets(overrides, 'default_hooks', 'checkpoint', 'interval'):
        steps = math.ceil(samples / cfg.train_dataloader.get('batch_size', 1))
        saving['interval'] = max(_STEPS_BETWEEN_SAVES // steps, 1)
    return sentence


def fit_window(
    cfg: Config, splits: list[Split], chosen: Input, overrides: Mapping[str, Any]
) -> str | None:
    """Have the window hold four in five objects of each class. `fit_views` sees to the rest.

    Smaller images cost nothing, so they come first. A larger window makes up the difference.
    """
    views = [view for view in random_views(cfg) if view.get('scale')]
    if not views or not cfg.get('auto_window') or 'crop_size' in names_in(overrides):
        return None
    scale = views[0]['scale']
    window = views[0]['crop_size']
    side = max(scale)
    objects = objects_in(splits, Input(resize=ResizeRule(scale)))
    input_sizes = objects.input_sizes
    by_class = [input_sizes[objects.classes == label] for label in np.unique(objects.classes)]
    large = max((np.percentile(sizes.max(axis=1), 80) for sizes in by_class), default=0)
    room = _ROOM if cfg.auto_window is True else cfg.auto_window
    wanted = min(room * large, side)
    if wanted <= window:
        return None
    small = min(np.percentile(np.sqrt(sizes.prod(axis=1)), 10) for sizes in by_class)
    shrink = 1 if chosen.size else np.clip(small / _SMALLEST, 1, wanted / window)
    new_side = min(whole_cells(side / shrink), side)
    if new_side < side:
        apply_image_size(cfg, new_side)
        cfg.model_input = chosen.changed(size=new_side).given()
    window = max(whole_cells(wanted * new_side / side), window)
    for view in random_views(cfg):
        if view.get('scale'):
            view['crop_size'] = window
    return (
        f'Some objects span {large / side:.0%} of their image, so images are sized to {new_side} '
        f'px and trained on in windows of {window} px. --image-size sets another size.'
    )
