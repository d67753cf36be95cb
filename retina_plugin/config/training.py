"""The config to train with, made in one pass. Each step takes a config, changes it and gives it.

find_config -> override -> fit_to_data -> fit_to_device
"""

from mmengine import Config

from retina_plugin.config import flags, sizing
from retina_plugin.config.augment import apply_augment
from retina_plugin.config.build import apply_shared_options, finish_config
from retina_plugin.config.input import input_of, settle_for_training
from retina_plugin.config.lookup import datasets_of, type_name
from retina_plugin.config.options import TrainingOptions
from retina_plugin.config.overrides import key_paths
from retina_plugin.config.sources import mentions
from retina_plugin.config.tiling import choose_tile
from retina_plugin.data.samples.measures import data_behind
from retina_plugin.errors import UserError
from retina_plugin.runtime.images.input import READING, Input

# What our configs inherit from MMDetection's RetinaNet, where nobody has chosen otherwise.
_INHERITED = {
    'train_dataloader.batch_size': 2,
    'train_dataloader.num_workers': 2,
    'val_dataloader.num_workers': 2,
}


def override(cfg: Config, options: TrainingOptions, split: str | None = None) -> Config:
    """Apply the flags, and then `--cfg-options`, which win over them.

    Raises:
        UserError: An option does not fit the config.
    """
    if cfg.get('sweep'):
        raise UserError(
            f'{options.config} is a sweep. Run: retina benchmark {options.config} --train'
        )
    apply_shared_options(cfg, options, 'train', split)
    _apply_flags(cfg, options)
    finish_config(cfg, options)
    if options.auto_scale_lr:
        cfg.merge_from_dict({'auto_scale_lr.enable': True})
    if options.resume:
        flags.apply_resume(cfg, options.resume)
    if not cfg.get('val_dataloader'):
        _train_on_every_image(cfg)
    _refuse_contradictions(cfg)
    return cfg


def fit_to_data(
    cfg: Config, options: TrainingOptions, resumed: Input | None, fine_tuned: Input | None
) -> tuple[Config, list[str]]:
    """Choose the input, the window and the length. Also gives sentences on what was chosen.

    What was asked for comes first, then what the weights were trained on, then the data.

    Args:
        resumed: The input of the run that is resumed.
        fine_tuned: That of the model that the run starts from.
    """
    data = data_behind(datasets_of(cfg, 'train'))
    earlier = resumed or fine_tuned
    tile, why = choose_tile(cfg, options.input, data, earlier, options.cfg_options)
    said = [why] if why else []

    asked = options.input.changed(tile=tile)
    is_scaling_open = not input_of(cfg).scaling
    chosen = settle_for_training(cfg, asked)
    if resumed and is_scaling_open and chosen.scaling:  # The training images may not be the same.
        chosen = settle_for_training(cfg, asked.changed(scaling=resumed.scaling))

    said += sizing.fit_to_data(
        cfg, chosen, options.cfg_options, bool(options.epochs), earlier, resumed
    )
    if chosen.given(READING):
        said.append(chosen.describe())
    return cfg, said


def fit_to_device(cfg: Config, options: TrainingOptions) -> Config:
    """List the settings that nobody has chosen, as `left_to_card`.

    The runner settles them, as that takes the model and all ranks. On a CPU they stay as written.
    """
    left = []
    wrapper = cfg.get('optim_wrapper') or {}
    is_plain = type_name(wrapper) == 'GuardedOptimWrapper'
    if (cfg.get('auto_amp') and is_plain) or wrapper.get('dtype') == 'auto':
        left.append('precision')
    rate_follows = (cfg.get('auto_scale_lr') or {}).get('enable')
    if cfg.get('auto_batch') and rate_follows and not options.batch_size:
        left += _unchosen(cfg, options, 'train_dataloader.batch_size')
    if cfg.get('auto_workers'):
        left += _unchosen(cfg, options, 'train_dataloader.num_workers')
        left += _unchosen(cfg, options, 'val_dataloader.num_workers')
    cfg.left_to_card = left
    return cfg


def _unchosen(cfg: Config, options: TrainingOptions, setting: str) -> list[str]:
    """The setting, if it has the inherited value and no file or option names it. Else nothing."""
    loader, key = setting.split('.')
    stage = loader.removesuffix('_dataloader')
    is_inherited = (cfg.get(loader) or {}).get(key) == _INHERITED[setting]
    is_overridden = [loader, key] in key_paths(options.cfg_options)
    if is_inherited and not is_overridden and not mentions(cfg, key, stage):
        return [setting]
    return []


def _apply_flags(cfg: Config, options: TrainingOptions) -> None:
    if options.teacher:
        flags.apply_teacher(cfg, options.teacher)
    if options.epochs:
        flags.apply_epochs(cfg, options.epochs)
    if options.augment:
        apply_augment(cfg, options.augment)
    if options.missing_labels:
        flags.apply_missing_labels(cfg)
    if options.empty:
        flags.apply_empty(cfg, options.empty)
    if options.amp:
        flags.apply_amp(cfg)
    if options.no_amp:
        flags.apply_no_amp(cfg)
    if options.tensorboard:
        flags.apply_tensorboard(cfg)
    if options.seed is not None:
        cfg.merge_from_dict({'randomness.seed': options.seed})
    if options.load_from:
        cfg.load_from = options.load_from
    if any(key.startswith('param_scheduler') for key in options.cfg_options):
        cfg.fit_warmup = False


def _train_on_every_image(cfg: Config) -> None:
    for dataset in datasets_of(cfg, 'train'):
        if type_name(dataset) == 'RetinaDataset':
            dataset.setdefault('hold_out', False)


def _refuse_contradictions(cfg: Config) -> None:
    mines = 'miner' in (cfg.model.get('train_cfg') or ())
    if mines and type_name(cfg.model.get('bbox_head', {})) == 'RetinaHead':
        raise UserError("RetinaHead ignores train_cfg.miner. Use type='PriorRetinaHead'.")
    scaling = cfg.get('auto_scale_lr') or {}
    if scaling.get('enable') and 'base_batch_size' not in scaling:
        raise UserError(
            'Scaling the learning rate needs the batch that it was written for. Add '
            '--cfg-options auto_scale_lr.base_batch_size=N'
        )
    wrapper = cfg.get('optim_wrapper') or {}
    constructor = wrapper.get('constructor') or 'DefaultOptimWrapperConstructor'
    has_decay = 'decay_rate' in (wrapper.get('paramwise_cfg') or {})
    if has_decay and constructor == 'DefaultOptimWrapperConstructor':
        raise UserError(
            f'{constructor} ignores paramwise_cfg.decay_rate. Set '
            'optim_wrapper.constructor=MergedGroupsConstructor.'
        )
