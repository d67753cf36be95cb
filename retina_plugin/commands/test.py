"""`retina test`: scoring a model file on labelled images."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mmdet.evaluation import DumpDetResults
from mmengine import Config, DefaultScope
from mmengine.evaluator import Evaluator
from mmengine.logging import print_log

from retina_plugin.commands.records.test import Test
from retina_plugin.compat.safe_load import load_checkpoint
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
from retina_plugin.engine.checkpoints.folder import drop_other_configs
from retina_plugin.engine.running import running
from retina_plugin.errors import UserError
from retina_plugin.evaluation.false_alarms import FalseAlarms
from retina_plugin.evaluation.headline import flat_metrics, headline
from retina_plugin.evaluation.metric import evaluation_of, retina_metrics
from retina_plugin.evaluation.outcome import Evaluation
from retina_plugin.files import fitted, write_json
from retina_plugin.modelfile.file import model_in, seen_in, thresholds_in, trained_input
from retina_plugin.modelfile.weights import classes_in
from retina_plugin.options import flag
from retina_plugin.outputs import Outputs
from retina_plugin.runtime.cap import nms_of, without_capped
from retina_plugin.runtime.images.input import Input
from retina_plugin.toolkit.empty.folders import with_boxes
from retina_plugin.toolkit.empty.scoring import false_alarms_in, summary_of, unseen_empty
from retina_plugin.toolkit.predict.detector import Detector
from retina_plugin.toolkit.predict.onnx_network import OnnxNetwork
from retina_plugin.toolkit.predict.onnx_score import LOADING, build_dataset, score_dataset
from retina_plugin.toolkit.reports.error_page import write_errors

_CONFIG_ENDING = '_test.py'
_LOOPS = ('UnpaddedTestLoop', 'TestLoop', '')  # Ours, and those that it can stand in for.
_REPORTS = ('pr_curves.png', 'confusion_matrix.png', 'errors.csv', 'errors.html')


@dataclass(frozen=True)
class Scored:
    """A model's scores. Printing it gives the summary that scoring ends with.

    Attributes:
        metrics: As in `metrics.json`. In a distributed job only the first process has them.
        split: The split that was scored, or None for a config's own test data.
        details: Each class's AP, curve and best threshold, unless the config has another metric.
        false_alarms: The boxes found in the `empty` images, if any were given.
    """

    metrics: dict[str, float]
    split: str | None
    work_dir: Path
    details: Evaluation | None = field(default=None, compare=False)
    summary: str = field(default='', compare=False)
    false_alarms: FalseAlarms | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.summary or repr(self)

    def __repr__(self) -> str:
        return f'<Scored on {self.split or "test"}: {headline(self.metrics) or "no metrics"}>'


def run(options: Test) -> Scored:
    model = options.model
    if model.endswith('.py'):
        raise UserError(f'{model} is a config. Give the model too: retina test CONFIG MODEL')
    if options.empty and (changed := options.given_of('image_size', 'tta', 'cfg_options')):
        raise UserError(
            f'--empty counts what `retina predict` draws, which has no {flag(changed[0])}.'
        )
    if options.empty and not options.data:
        return _score_empty(options, model)
    if options.config is None and options.data is None:
        raise UserError('Give the labelled images to score the model on, with --data PATH.')
    if options.out and not options.out.endswith(('.pkl', '.pickle')):
        raise UserError(f'--out writes a pickle, so {options.out} must end in .pkl or .pickle.')
    return (_score_onnx if options.is_onnx else _score)(options, model)


def _empty_images(options: Test, seen: str | None) -> tuple[Split | None, list[str]]:
    """The empty images to look at, if any were given, and sentences on those left out."""
    if not options.empty:
        return None, []
    splits = load_data(options.data, **options.given(DataOptions)).splits if options.data else {}
    return unseen_empty(options.empty, Seen.of_text(seen), map(with_boxes, splits.values()))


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
    # MMDetection names each drawing as its image, in a new folder unless this leads elsewhere.
    folder = Path(options.work_dir or cfg.work_dir, 'TIME', options.show_dir or '')
    drawn = Path(os.path.normpath(folder))
    if options.show_dir and drawn.is_dir() and any(drawn.iterdir()):
        raise UserError(f'--show-dir could overwrite the files in {drawn}. Give a new folder.')
    if options.show or options.show_dir:
        hooks = cfg.setdefault('default_hooks', {})
        drawing: dict[str, Any] = dict(draw=True, show=options.show, wait_time=options.wait_time)
        drawing |= dict(test_out_dir=options.show_dir) if options.show_dir else {}
        written = hooks.get('visualization') or {}
        cfg.default_hooks.visualization = {'type': 'DetVisualizationHook', **written, **drawing}

    finish_config(cfg, options)
    chosen = settle_for_testing(cfg, trained, options.input)
    cfg.load_from, cfg.resume = options.model, False
    # The runner saves its config under this name, which must not replace training's.
    object.__setattr__(cfg, '_filename', fitted(Path(cfg.filename).stem, _CONFIG_ENDING))
    for metric in dicts_in(cfg.test_evaluator):
        if type_name(metric) == 'RetinaMetric':
            metric.setdefault('report_dir', cfg.work_dir)
            metric.update({'proposal_nums': [options.cap]} if options.max_detections else {})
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


def _score(options: Test, model: str) -> Scored:
    checkpoint = load_checkpoint(model)
    trained = trained_input(checkpoint)
    options = replace(options, image_size=options.image_size or trained.size)
    base = None if options.config else scoring_config(model_in(checkpoint, model).config)
    cfg = build_config(options, base, classes_in(checkpoint), trained)
    data_checks.require_data(cfg, ('test',))
    thresholds = thresholds_in(checkpoint, cfg.model)
    empty, said = _empty_images(options, seen_in(checkpoint))
    with (
        running(cfg) as runner,
        _outputs(cfg, options) if runner.rank == 0 else nullcontext() as to,
    ):
        for metric in retina_metrics(runner.test_evaluator):
            metric.stored_thresholds = without_capped(thresholds, seen_in(checkpoint))
            metric.nms = nms_of(runner.model)
        if options.out is not None:
            # 'gpu' gathers through the process group, so nodes need no shared folder.
            runner.test_evaluator.metrics.append(DumpDetResults(options.out, collect_device='gpu'))
        metrics = runner.test()
        details = evaluation_of(runner.test_evaluator)
        notes = [*getattr(runner, 'notes', []), *said]
        return _report(metrics, details, cfg, options, to, seen_in(checkpoint), notes, empty)


def _score_onnx(options: Test, model: str) -> Scored:
    for name in ('show', 'show_dir', 'tta', 'image_size'):
        if getattr(options, name):
            raise UserError(f'{flag(name)} needs the model.pth that this ONNX file came from.')
    if launch.detect_launcher(options.launcher) != 'none':
        raise UserError('An ONNX file is scored in one process. Leave out the launcher.')
    base = None if options.config else scoring_config({'test_pipeline': LOADING})
    settings = OnnxNetwork(model, 'cpu').settings
    cfg = build_config(options, base, (), settings.input)
    data_checks.require_data(cfg, ('test',))
    with DefaultScope.overwrite_default_scope('mmdet'):
        data_checks.preflight(cfg, ('test',))
        notes = for_scoring(cfg.test_dataloader.dataset, Seen.of_text(settings.seen))
        evaluator = Evaluator(cfg.test_evaluator)
    empty, said = _empty_images(options, settings.seen)
    if options.out is not None:
        evaluator.metrics.append(DumpDetResults(options.out))
    with _outputs(cfg, options) as to:
        how = {name: getattr(options, name) for name in ('device', 'tile', 'bands')}
        how.update(batch_size=options.batch_size or 1, max_detections=options.cap)
        detector = Detector(model, threshold='all', **how)
        dataset = build_dataset(cfg.test_dataloader.dataset, detector.classes)
        metrics = score_dataset(detector, dataset, evaluator, options.cap)
        details = evaluation_of(evaluator)
        return _report(metrics, details, cfg, options, to, settings.seen, notes + said, empty)


def _score_empty(options: Test, model: str) -> Scored:
    if needing := options.given_of('split', 'out', 'show', 'show_dir'):
        raise UserError(f'Beside --empty, {flag(needing[0])} needs --data.')
    if launch.detect_launcher(options.launcher) != 'none':
        raise UserError('--empty alone takes one process. Leave out the launcher.')
    seen = (
        OnnxNetwork(model, 'cpu').settings.seen
        if options.is_onnx
        else seen_in(load_checkpoint(model))
    )
    empty, notes = _empty_images(options, seen)
    cfg = scoring_config({})
    cfg.work_dir = options.work_dir or cfg.work_dir
    with _outputs(cfg, options) as to:
        return _report({}, None, cfg, options, to, seen, notes, empty)


def _predictor(options: Test) -> Detector:
    """The model as `retina predict` would run it."""
    names = options.given_of('device', 'tile', 'bands', 'batch_size', 'max_detections')
    config = None if options.is_onnx else options.config
    return Detector(options.model, config=config, **{n: getattr(options, n) for n in names})


@contextmanager
def _outputs(cfg: Config, options: Test) -> Iterator[Path]:
    """Guard the files that scoring writes, and give the path for the metrics."""
    folder, keys = Path(cfg.work_dir), []
    with suppress(OSError, ValueError, TypeError):
        keys = list(json.loads((folder / 'metrics.json').read_bytes()))
    name = 'test_metrics.json' if 'step' in keys else 'metrics.json'  # Training's own stays.
    inputs = [options.model, options.config, *(options.data or ())]
    with ExitStack() as guards:
        guards.enter_context(Outputs(folder, 'test', [name, *_REPORTS], inputs=inputs))
        prefixes = (each.get('outfile_prefix') for each in dicts_in(cfg.test_evaluator))
        others = [options.out, *(f'{prefix}.bbox.json' for prefix in prefixes if prefix)]
        for out in map(Path, filter(None, others)):
            guards.enter_context(Outputs(out.parent, 'test', [out.name], inputs=inputs))
        yield folder / name
    if 'step' not in keys:
        has_runner = (options.data or not options.empty) and not options.is_onnx
        drop_other_configs(cfg, _CONFIG_ENDING, own=bool(has_runner))


def _report(
    metrics: Mapping[str, Any],
    details: Evaluation | None,
    cfg: Config,
    options: Test,
    path: Path | None,
    seen: str | None,
    notes: Sequence[str],
    empty: Split | None,
) -> Scored:
    split = datasets_of(cfg, 'test')[0].split if options.data else None
    if part := next((one['part'] for one in dicts_in(cfg.test_dataloader) if 'part' in one), None):
        split = part  # Of the one image's area.
    if path is None:
        return Scored({}, split, Path(cfg.work_dir))
    scores = flat_metrics(metrics)
    where = "the config's test data"
    if options.data:
        where = f'the {split} split of {" and ".join(options.data)}'
        where = where.replace('the all split', 'all the images')
    lines = [f'On {where}: {headline(scores) or "no metrics"}'] * bool(options.data or not empty)
    if alarms := false_alarms_in(empty, _predictor(options)) if empty else None:
        scores |= {f'coco/{key}': value for key, value in alarms.metrics().items()}
        lines += summary_of(alarms)
    write_json(path, scores)
    lines += [*notes, f'Metrics: {path}']
    if details or alarms:
        lines.append(f'Mistakes: {write_errors(details, path.parent, alarms)}')
    # A model that knows its training images has had them left out.
    for each in options.data if options.data and split == 'test' and not seen else ():
        if 'test' not in load_data(each, **options.given(DataOptions)).given:
            lines.append(
                f'warning: All of {each} was scored, going by its name. If the model was '
                'trained on it, add --split val.'
            )
    print_log('\n'.join(lines), 'current')
    return Scored(scores, split, path.parent, details, '\n'.join(lines), alarms)
