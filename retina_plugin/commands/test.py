"""`retina test`: scoring a model file on labelled images."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmdet.evaluation import DumpDetResults
from mmengine import Config, DefaultScope
from mmengine.evaluator import Evaluator

from retina_plugin.commands.records.test import Test
from retina_plugin.commands.scored import (
    CONFIG_ENDING,
    Scored,
    guarded_outputs,
    scored_split,
    write_scores,
)
from retina_plugin.config import flags
from retina_plugin.config.build import finish_config, scoring_config, start_config
from retina_plugin.config.input import settle_for_testing
from retina_plugin.config.lookup import datasets_of, dicts_in, type_name
from retina_plugin.data.labels.loading import load_data
from retina_plugin.data.labels.options import DataOptions
from retina_plugin.data.labels.records import Split
from retina_plugin.data.labels.seen import Seen
from retina_plugin.data.samples.unseen import for_scoring
from retina_plugin.engine import data_checks, launch
from retina_plugin.engine.running import running
from retina_plugin.errors import UserError
from retina_plugin.evaluation.false_alarms import FalseAlarms
from retina_plugin.evaluation.metric import evaluation_of, retina_metrics
from retina_plugin.files import fitted
from retina_plugin.modelfile.file import model_in, seen_in, thresholds_in, trained_input
from retina_plugin.modelfile.migration import open_checkpoint
from retina_plugin.modelfile.weights import classes_in
from retina_plugin.options import flag
from retina_plugin.runtime.images.input import Input
from retina_plugin.runtime.onnx_network import OnnxNetwork
from retina_plugin.toolkit.empty.folders import with_boxes
from retina_plugin.toolkit.empty.scoring import false_alarms_in, unseen_empty
from retina_plugin.toolkit.predict.detector import Detector
from retina_plugin.toolkit.predict.onnx_score import LOADING, build_dataset, score_dataset

_LOOPS = ('UnpaddedTestLoop', 'TestLoop', '')  # Ours, and those that it can stand in for.


def run(options: Test) -> Scored:
    if options.model.endswith('.py'):
        raise UserError(
            f'{options.model} is a config. Give the model too: retina test CONFIG MODEL'
        )
    unlike_predict = options.given_of('image_size', 'tta', 'cfg_options')
    if options.empty and unlike_predict:
        raise UserError(
            f'--empty counts what `retina predict` draws, which has no {flag(unlike_predict[0])}.'
        )
    if not options.has_labels:
        return _score_empty(options)
    if options.config is None and options.data is None:
        raise UserError('Give the labelled images to score the model on, with --data PATH.')
    if options.out and not options.out.endswith(('.pkl', '.pickle')):
        raise UserError(f'--out writes a pickle, so {options.out} must end in .pkl or .pickle.')
    return _score_onnx(options) if options.is_onnx else _score_checkpoint(options)


def main(options: Test) -> int:
    options.call()  # The summary is the end of the log.
    return 0


def build_config(
    options: Test, base: Config | None, classes: Sequence[str], trained: Input
) -> Config:
    """The config to score with, for a model with these classes and this input."""
    cfg = start_config(options, 'test', base, options.split)
    # Other data sets don't match labels by name. The runner reorders the head's rows for them.
    if classes and type_name(datasets_of(cfg, 'test')[0]) == 'RetinaDataset':
        flags.apply_classes(cfg, classes)
    if options.show or options.show_dir:
        _apply_drawing(cfg, options)
    finish_config(cfg, options)
    chosen = settle_for_testing(cfg, trained, options.input)
    cfg.load_from = options.model
    cfg.resume = False
    object.__setattr__(cfg, '_filename', fitted(Path(cfg.filename).stem, CONFIG_ENDING))
    for metric in dicts_in(cfg.test_evaluator):
        if type_name(metric) == 'RetinaMetric':
            metric.setdefault('report_dir', cfg.work_dir)
            if options.max_detections:
                metric['proposal_nums'] = [options.cap]
    if options.max_detections and type_name(cfg.test_cfg) not in _LOOPS:
        raise UserError(f'--max-detections needs {_LOOPS[0]} as test_cfg.')
    if options.cap and type_name(cfg.test_cfg) in _LOOPS:
        cfg.test_cfg.update(type=_LOOPS[0], max_detections=options.cap)
    whole_images = options.given_of('tta', 'show', 'show_dir')
    if whole_images and chosen.tile:
        raise UserError(
            f'{flag(whole_images[0])} works on whole images, and these are read by tiles. To '
            'see the boxes, use `retina predict`.'
        )
    if options.tta:
        flags.apply_tta(cfg)
    return cfg


def _apply_drawing(cfg: Config, options: Test) -> None:
    drawing: dict[str, Any] = dict(draw=True, show=options.show, wait_time=options.wait_time)
    if options.show_dir:
        # MMDetection names each drawing as its image, in a new folder unless this leads elsewhere.
        folder = Path(options.work_dir or cfg.work_dir, 'TIME', options.show_dir)
        folder = Path(os.path.normpath(folder))
        if folder.is_dir() and any(folder.iterdir()):
            raise UserError(f'--show-dir could overwrite the files in {folder}. Give a new folder.')
        drawing['test_out_dir'] = options.show_dir
    written = cfg.setdefault('default_hooks', {}).get('visualization') or {}
    cfg.default_hooks.visualization = {'type': 'DetVisualizationHook', **written, **drawing}


def _score_checkpoint(options: Test) -> Scored:
    checkpoint = open_checkpoint(options.model)
    trained = trained_input(checkpoint)
    options = replace(options, image_size=options.image_size or trained.size)
    base = None if options.config else scoring_config(model_in(checkpoint, options.model).config)
    cfg = build_config(options, base, classes_in(checkpoint), trained)
    data_checks.require_data(cfg, ('test',))
    thresholds = thresholds_in(checkpoint, cfg.model)
    empty, empty_notes = _empty_images(options, seen_in(checkpoint))
    with (
        running(cfg) as runner,
        guarded_outputs(cfg, options) if runner.rank == 0 else nullcontext() as path,
    ):
        for metric in retina_metrics(runner.test_evaluator):
            metric.stored_thresholds = thresholds
        if options.out is not None:
            # 'gpu' gathers through the process group, so nodes need no shared folder.
            runner.test_evaluator.metrics.append(DumpDetResults(options.out, collect_device='gpu'))
        metrics = runner.test()
        if path is None:
            return Scored({}, scored_split(cfg, options), Path(cfg.work_dir))
        return write_scores(
            options,
            path,
            split=scored_split(cfg, options),
            metrics=metrics,
            details=evaluation_of(runner.test_evaluator),
            alarms=_false_alarms(options, empty),
            notes=[*getattr(runner, 'notes', []), *empty_notes],
            knows_its_images=bool(seen_in(checkpoint)),
        )


def _score_onnx(options: Test) -> Scored:
    need_torch = options.given_of('show', 'show_dir', 'tta', 'image_size')
    if need_torch:
        raise UserError(f'{flag(need_torch[0])} needs the model.pth that this ONNX file came from.')
    if launch.detect_launcher(options.launcher) != 'none':
        raise UserError('An ONNX file is scored in one process. Leave out the launcher.')
    base = None if options.config else scoring_config({'test_pipeline': LOADING})
    settings = OnnxNetwork(options.model, 'cpu').settings
    cfg = build_config(options, base, (), settings.input)
    data_checks.require_data(cfg, ('test',))
    with DefaultScope.overwrite_default_scope('mmdet'):
        data_checks.preflight(cfg, ('test',))
        notes = for_scoring(cfg.test_dataloader.dataset, Seen.of_text(settings.seen))
        evaluator = Evaluator(cfg.test_evaluator)
    empty, empty_notes = _empty_images(options, settings.seen)
    if options.out is not None:
        evaluator.metrics.append(DumpDetResults(options.out))
    with guarded_outputs(cfg, options) as path:
        detector = Detector(
            options.model,
            threshold='all',
            device=options.device,
            tile=options.tile,
            bands=options.bands,
            batch_size=options.batch_size or 1,
            max_detections=options.cap,
        )
        dataset = build_dataset(cfg.test_dataloader.dataset, detector.classes)
        metrics = score_dataset(detector, dataset, evaluator, options.cap)
        return write_scores(
            options,
            path,
            split=scored_split(cfg, options),
            metrics=metrics,
            details=evaluation_of(evaluator),
            alarms=_false_alarms(options, empty),
            notes=notes + empty_notes,
            knows_its_images=bool(settings.seen),
        )


def _score_empty(options: Test) -> Scored:
    need_labels = options.given_of('split', 'out', 'show', 'show_dir')
    if need_labels:
        raise UserError(f'Beside --empty, {flag(need_labels[0])} needs --data.')
    if launch.detect_launcher(options.launcher) != 'none':
        raise UserError('--empty alone takes one process. Leave out the launcher.')
    if options.is_onnx:
        seen = OnnxNetwork(options.model, 'cpu').settings.seen
    else:
        seen = seen_in(open_checkpoint(options.model))
    empty, notes = _empty_images(options, seen)
    cfg = scoring_config({})
    cfg.work_dir = options.work_dir or cfg.work_dir
    with guarded_outputs(cfg, options) as path:
        return write_scores(
            options,
            path,
            split=None,
            metrics={},
            details=None,
            alarms=_false_alarms(options, empty),
            notes=notes,
            knows_its_images=bool(seen),
        )


def _empty_images(options: Test, seen: str | None) -> tuple[Split | None, list[str]]:
    """The empty images to look at, if any were given, and sentences on those left out."""
    if not options.empty:
        return None, []
    splits = load_data(options.data, **options.given(DataOptions)).splits if options.data else {}
    return unseen_empty(options.empty, Seen.of_text(seen), map(with_boxes, splits.values()))


def _false_alarms(options: Test, empty: Split | None) -> FalseAlarms | None:
    """What the model draws on them, run as `retina predict` would run it."""
    if not empty:
        return None
    names = options.given_of('device', 'tile', 'bands', 'batch_size', 'max_detections')
    given = {name: getattr(options, name) for name in names}
    config = None if options.is_onnx else options.config
    return false_alarms_in(empty, Detector(options.model, config=config, **given))
