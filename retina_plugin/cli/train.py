"""Train a detector."""

import argparse
from pathlib import Path

from mmengine import Config

from retina_plugin.cli import run_options
from retina_plugin.cli.options import positive_int
from retina_plugin.config import flags
from retina_plugin.config.lookup import type_name
from retina_plugin.engine import data_checks
from retina_plugin.engine.hooks.best_model import BestModelHook, headline
from retina_plugin.engine.hooks.interrupt import Interrupted
from retina_plugin.engine.parts import hooks_of
from retina_plugin.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('config', help="a config's path, or a shipped config's name")
    run_options.add_run_options(parser)
    parser.add_argument(
        '--epochs', type=positive_int, metavar='N', help='the schedule is stretched to fit'
    )
    parser.add_argument('--amp', action='store_true', help='train in mixed precision')
    parser.add_argument('--tensorboard', action='store_true', help='log to TensorBoard as well')
    parser.add_argument(
        '--auto-scale-lr',
        action='store_true',
        help='fit the learning rate to the total batch (on already in the shipped configs)',
    )
    parser.add_argument(
        '--resume',
        nargs='?',
        const='auto',
        metavar='CHECKPOINT',
        help='carry on from this checkpoint, or from the newest in the work folder',
    )


def build_config(args: argparse.Namespace) -> Config:
    """The config that the arguments describe."""
    cfg, _ = run_options.configure(args)
    if not cfg.get('train_dataloader'):
        raise UserError(f'{args.config} has no train_dataloader, so it cannot be trained.')
    if cfg.get('sweep'):
        raise UserError(f'{args.config} is a sweep. Run: retina benchmark {args.config} --train')
    if args.epochs:
        flags.apply_epochs(cfg, args.epochs)
    if args.batch_size:
        cfg.train_dataloader.batch_size = args.batch_size
    if args.image_size:
        flags.apply_image_size(cfg, args.image_size)
    if args.amp:
        flags.apply_amp(cfg)
    if args.tensorboard:
        flags.apply_tensorboard(cfg)
    if any(key.startswith('param_scheduler') for key in args.cfg_options or ()):
        cfg.fit_warmup = False
    run_options.apply_overrides(cfg, args)
    mines = 'miner' in (cfg.model.get('train_cfg') or ())
    if mines and type_name(cfg.model.get('bbox_head', {})) == 'RetinaHead':
        raise UserError("RetinaHead ignores train_cfg.miner. Use type='PriorRetinaHead'.")
    if args.auto_scale_lr:
        cfg.merge_from_dict({'auto_scale_lr.enable': True})
    scaling = cfg.get('auto_scale_lr') or {}
    if scaling.get('enable') and 'base_batch_size' not in scaling:
        raise UserError(
            'Scaling the learning rate needs the batch that it was written for. Add '
            '--cfg-options auto_scale_lr.base_batch_size=N'
        )
    if args.resume == 'auto' and cfg.runner_type == 'RetinaRunner':
        cfg.resume = 'auto'
    elif args.resume:
        cfg.resume, cfg.load_from = True, None if args.resume == 'auto' else args.resume
    return cfg


def run(args: argparse.Namespace) -> int:
    cfg = build_config(args)
    data_checks.require_data(cfg, ('train', 'val'))
    with run_options.running(cfg, args) as runner:
        try:
            runner.train()
        except Interrupted as stop:
            return stop.status
        for hook in hooks_of(runner, BestModelHook):
            if hook.best is not None:
                best = hook.best
                where = (
                    f'epoch {best["epoch"]:.0f}' if best['epoch'] else f'step {best["step"]:.0f}'
                )
                scores = headline(best) or 'not validated'
                runner.logger.info(f'Best weights, from {where}: {scores}')
                runner.logger.info(f'Model: {Path(cfg.work_dir, "model.pth")}')
    return 0
