"""The steps from options to a config that training and scoring share."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine import Config

from retina_plugin.choices import DEFAULT_CONFIG
from retina_plugin.config import flags
from retina_plugin.config.catalog import load_config
from retina_plugin.config.evaluators import serve_evaluators
from retina_plugin.config.options import Options
from retina_plugin.config.overrides import apply_overrides
from retina_plugin.config.resizing import apply_image_size
from retina_plugin.config.zoo import find_teacher
from retina_plugin.data.labels.options import DataOptions
from retina_plugin.errors import UserError


def find_config(options: Options, stage: str, base: Config | None = None) -> Config:
    """The config that the options name, or else `base`, with its work folder and its runner.

    Raises:
        UserError: It can't be loaded, or has no loader for `stage`, which is 'train' or 'test'.
    """
    cfg = load_config(options.config or DEFAULT_CONFIG) if base is None else base
    if not cfg.get(f'{stage}_dataloader'):
        raise UserError(f'{options.config} has no {stage}_dataloader, so nothing to {stage} on.')
    find_teacher(cfg)
    cfg.setdefault('runner_type', 'RetinaRunner')
    named = options.work_dir or options.cfg_options.get('work_dir') or cfg.get('work_dir')
    cfg.work_dir = named or os.path.join('work_dirs', Path(cfg.filename).stem)
    return cfg


def apply_shared_options(cfg: Config, options: Options, stage: str, split: str | None) -> Config:
    """Apply the options that both commands have. A command's own come next, then `finish_config`.

    Args:
        split: The split of `options.data` to test on.

    Raises:
        UserError: The data can't be read, or an option doesn't fit the config.
    """
    cfg.launcher = options.launcher
    if options.launcher != 'none':  # MMEngine looks for it there.
        os.environ.setdefault('LOCAL_RANK', str(options.local_rank))
    if options.data:
        flags.apply_data(cfg, options.data, split=split, **options.given(DataOptions))
    elif split:
        raise UserError('--split needs --data.')
    if options.batch_size:
        cfg[f'{stage}_dataloader'].batch_size = options.batch_size
    if options.image_size:
        apply_image_size(cfg, options.image_size)
    if options.device:
        cfg.device = options.device
    return cfg


def start_config(options: Options, stage: str, base: Config | None, split: str | None) -> Config:
    """`find_config`, and then `apply_shared_options`."""
    return apply_shared_options(find_config(options, stage, base), options, stage, split)


def finish_config(cfg: Config, options: Options) -> None:
    """Apply `cfg_options`, which win over what other options derive, and then `work_dir`."""
    apply_overrides(cfg, options.cfg_options)
    for stage in ('train', 'val', 'test'):
        loader = cfg.get(f'{stage}_dataloader') or {}
        if loader.get('persistent_workers') and not loader.get('num_workers'):
            loader['persistent_workers'] = False
        if loader and options.data and stage != 'train':
            serve_evaluators(cfg, stage)
    cfg.work_dir = options.work_dir or cfg.work_dir


def scoring_config(stored: Mapping[str, Any]) -> Config:
    """A config to score with, around the network and test pipeline that a model file holds."""
    cfg = Config(
        dict(
            default_scope='mmdet',
            model=stored.get('model', {}),
            test_dataloader=dict(
                sampler=dict(type='DefaultSampler', shuffle=False),
                batch_size=1,
                dataset=dict(pipeline=stored.get('test_pipeline', [])),
            ),
            test_evaluator=dict(type='RetinaMetric'),
            test_cfg=dict(type='UnpaddedTestLoop'),
            visualizer=dict(type='DetLocalVisualizer'),
            work_dir='work_dirs/scores',
        )
    )
    object.__setattr__(cfg, '_filename', 'model.py')
    return cfg
