"""Score a checkpoint or an ONNX file."""

import argparse
from pathlib import Path
from typing import Any

from mmdet.engine.hooks.utils import trigger_visualization_hook
from mmdet.evaluation import DumpDetResults
from mmengine import Config

from retina_plugin.cli import run_options
from retina_plugin.cli.options import data_options
from retina_plugin.compat.safe_load import load_checkpoint
from retina_plugin.config import flags
from retina_plugin.config.lookup import dicts_in, inner_datasets, type_name
from retina_plugin.data import load_data
from retina_plugin.engine import data_checks
from retina_plugin.engine.hooks.best_model import flat_metrics, headline
from retina_plugin.errors import UserError
from retina_plugin.files import write_json
from retina_plugin.modelfile.file import trained_image_size
from retina_plugin.modelfile.weights import classes_in


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('config', help="a config's path, or a shipped config's name")
    parser.add_argument('checkpoint', help='model.pth, any MMDetection checkpoint, or FILE.onnx')
    run_options.add_run_options(parser)
    parser.add_argument('--split', metavar='NAME', help='default: test if there is one, else val')
    parser.add_argument('--out', metavar='FILE.pkl', help='dump the predictions, as stock does')
    parser.add_argument('--show', action='store_true', help='show the predictions in a window')
    parser.add_argument('--show-dir', metavar='DIR', help='draw them in WORK_DIR/TIME/DIR')
    parser.add_argument('--wait-time', type=float, default=2, help='seconds to show each image')
    parser.add_argument('--tta', action='store_true', help='use test-time augmentation')


def run(args: argparse.Namespace) -> None:
    if args.out is not None and not args.out.endswith(('.pkl', '.pickle')):
        raise UserError(f'--out writes a pickle, so {args.out} must end in .pkl or .pickle.')
    cfg, split = run_options.configure(args)
    if not cfg.get('test_dataloader'):
        raise UserError(f'{args.config} has no test_dataloader, so there is nothing to score.')
    is_onnx = args.checkpoint.lower().endswith('.onnx')
    metrics = _score_onnx(cfg, args) if is_onnx else _score_checkpoint(cfg, args)
    if metrics is not None:
        path, scores = Path(cfg.work_dir, 'metrics.json'), flat_metrics(metrics)
        write_json(path, scores)
        where = f'the {split} split of {args.data}' if split else "the config's test data"
        print(f'On {where}: {headline(scores) or "no metrics"}\nMetrics: {path}')
        if split == 'test' and 'test' not in load_data(args.data, **data_options(args)).given:
            print(
                f'warning: All of {args.data} was scored, going by its name. If the model was '
                'trained on it, add --split val.'
            )


def _score_onnx(cfg: Config, args: argparse.Namespace) -> dict[str, Any]:
    from retina_plugin.predict import score_onnx

    for name in ('out', 'show', 'show_dir', 'tta', 'image_size', 'batch_size'):
        if vars(args)[name]:
            raise UserError(f'--{name.replace("_", "-")} does not apply to an ONNX file.')
    if cfg.launcher != 'none':
        raise UserError('An ONNX file is scored in one process. Leave out the launcher.')
    run_options.apply_overrides(cfg, args)
    data_checks.require_data(cfg, ('test',))
    data_checks.preflight(cfg, ('test',))
    return score_onnx(args.checkpoint, cfg.test_dataloader.dataset.to_dict(), cfg.work_dir)


def _score_checkpoint(cfg: Config, args: argparse.Namespace) -> dict[str, Any] | None:
    """The metrics on rank 0, and None on the others."""
    _follow_checkpoint(cfg, args)
    if args.batch_size:
        cfg.test_dataloader.batch_size = args.batch_size
    run_options.apply_overrides(cfg, args)
    data_checks.require_data(cfg, ('test',))
    cfg.load_from, cfg.resume = args.checkpoint, False
    # The runner saves its config under this name, which must not replace training's.
    object.__setattr__(cfg, '_filename', f'{Path(cfg.filename).stem}_test.py')
    for metric in dicts_in(cfg.test_evaluator):
        if type_name(metric) == 'RetinaMetric':
            metric.setdefault('report_dir', cfg.work_dir)
    if args.show or args.show_dir:
        cfg.merge_from_dict({'default_hooks.visualization.draw': True})
        cfg.default_hooks.visualization.setdefault('type', 'DetVisualizationHook')
        trigger_visualization_hook(cfg, args)
    if args.tta:
        flags.apply_tta(cfg)
    with run_options.running(cfg, args) as runner:
        if args.out is not None:
            runner.test_evaluator.metrics.append(DumpDetResults(out_file_path=args.out))
        metrics = runner.test()
    return metrics if runner.rank == 0 else None


def _follow_checkpoint(cfg: Config, args: argparse.Namespace) -> None:
    """Use the checkpoint's classes, in its order, and the image size that it was trained at."""
    checkpoint = load_checkpoint(args.checkpoint)
    if size := args.image_size or trained_image_size(checkpoint):
        flags.apply_image_size(cfg, size)
    datasets = inner_datasets(cfg.test_dataloader.dataset)
    # Other data sets don't match labels by name. For them the runner reorders the head's rows.
    if (classes := classes_in(checkpoint)) and type_name(datasets[0]) == 'RetinaDataset':
        flags.apply_classes(cfg, classes)
