"""Setting a recipe's length from the size of the data, as a config's `auto_epochs` asks."""

import math
from dataclasses import dataclass

from mmengine import Config

from retina_plugin.config.flags import apply_epochs
from retina_plugin.config.lookup import inner_datasets
from retina_plugin.config.options import Options
from retina_plugin.config.tiling import data_behind, reading_of
from retina_plugin.data.windows import count_windows
from retina_plugin.errors import UserError

_STEPS_BETWEEN_SAVES = 100


@dataclass(frozen=True)
class AutoEpochs:
    """A run on n images lasts `epochs * (images / n) ** power` epochs, and at least `least`.

    So more data gets more steps, though fewer passes over it. It is validated about `validations`
    times, whatever its length. The length is left alone if `max_epochs` is not `epochs`.
    """

    epochs: int
    images: int
    power: float = 0.6
    least: int = 4
    validations: int = 4

    def epochs_for(self, images: int) -> int:
        return max(round(self.epochs * (self.images / images) ** self.power), self.least)


def fit_epochs(cfg: Config, options: Options) -> str | None:
    """Apply `auto_epochs`, and say in a sentence what was chosen.

    An interval stays if the options set it, or if a config has changed it from 1.

    Raises:
        UserError: `auto_epochs` is not a dict of `AutoEpochs`' fields.
    """
    given, loop = cfg.get('auto_epochs'), cfg.train_cfg
    if not given or 'max_epochs' not in loop or not (samples := _samples(cfg)):
        return None
    try:
        rule = AutoEpochs(**given)
        chosen = rule.epochs_for(samples)
    except TypeError as error:
        raise UserError(f'auto_epochs cannot be {given!r}: {error}') from None
    cfg.auto_epochs = None  # The config that is saved with the run repeats it as it is.
    sentence, asked = None, repr(options.cfg_options)
    if loop.max_epochs == rule.epochs:
        apply_epochs(cfg, chosen)
        what = 'tile' if reading_of(cfg).tile else 'training image'
        sentence = (
            f'{chosen} epochs were chosen for {samples:,} {what}{"s" * (samples > 1)}. More '
            'usually score higher: see --epochs.'
        )
    steps = math.ceil(samples / cfg.train_dataloader.get('batch_size', 1))
    if loop.get('val_interval', 1) == 1 and 'val_interval' not in asked:
        loop.val_interval = math.ceil(loop.max_epochs / rule.validations)
    saving = (cfg.get('default_hooks') or {}).get('checkpoint')
    if saving and saving.get('interval') == 1 and 'checkpoint' not in asked:
        saving.interval = max(_STEPS_BETWEEN_SAVES // steps, 1)
    return sentence


def _samples(cfg: Config) -> int:
    """The images or tiles in an epoch. It is 0 if some are in a stock data set."""
    tile, count = reading_of(cfg).tile, 0
    for found in map(data_behind, inner_datasets(cfg.train_dataloader.dataset)):
        if found is None or (split := found[0].splits.get(found[1])) is None:
            return 0
        count += count_windows(split.images.size, tile) if tile else len(split)
    return count
