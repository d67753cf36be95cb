"""The steps from options to a config that training and scoring share."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine import Config

from retina_plugin.choices import DEFAULT_CONFIG
from retina_plugin.config import flags
from retina_plugin.config.catalog import load_config
from retina_plugin.config.options import Options
from retina_plugin.config.overrides import apply_overrides
from retina_plugin.config.resizing import apply_image_size
from retina_plugin.config.zoo import find_teacher
from retina_plugin.data.labels.options import DataOptions
from retina_plugin.errors import UserError


def start_config(options: Options, stage: str, base: Config | None, split: str | None) -> Config:
    """A config with the shared options applied. A command's own come next, then `finish_config`.

    Args:
        stage: 'train' or 'test'.
        base: The config to change, in place of the one that the options name.
        split: The split of `options.data` to test on.

    Raises:
        UserError: The data can't be read, or an option doesn't fit the config.
    """
    cfg = load_config(options.config or DEFAULT_CONFIG) if base is None else base
    if not cfg.get(f'{stage}_dataloader'):
        raise UserError(f'{options.config} has no {stage}_dataloader, so nothing to {stage} on.')
    find_teacher(cfg)
    cfg.launcher = options.launcher
    if options.launcher != 'none':  # MMEngine looks for it there.
        os.environ.setdefault('LOCAL_RANK', str(options.local_rank))
    cfg.setdefault('runner_type', 'RetinaRunner')
    cfg.work_dir = cfg.get('work_dir') or os.path.join('work_dirs', Path(cfg.filename).stem)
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


def finish_config(cfg: Config, options: Options) -> None:
    """Apply `cfg_options`, which win over what other options derive, and then `work_dir`."""
    apply_overrides(cfg, options.cfg_options)
    for stage in ('train', 'val', 'test'):
        loader = cfg.get(f'{stage}_dataloader') or {}
        if loader.get('persistent_workers') and not loader.get('num_workers'):
            loader['persistent_workers'] = False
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
