"""Training and scoring variants, each in a process of its own, so that a sweep can be resumed."""

import copy
import json
import os
import re
import subprocess
import sys
import time
import zlib
from pathlib import Path
from typing import Any

from mmengine import Config

from retina_plugin.benchmarking.variants import Variant
from retina_plugin.config.input import input_of
from retina_plugin.engine.running import DIVERGED
from retina_plugin.errors import UserError
from retina_plugin.evaluation.headline import metric_named
from retina_plugin.files import atomic_write, write_json
from retina_plugin.modelfile.stored_config import plain

SCORES = {
    'ap': 'bbox_mAP',
    'ap50': 'bbox_mAP_50',
    'ap75': 'bbox_mAP_75',
    'ap_s': 'bbox_mAP_s',
    'ap_m': 'bbox_mAP_m',
    'ap_l': 'bbox_mAP_l',
}
# A run's `seed`, its `SCORES` from 0 to 1, and its wall time in `seconds`. A score is None if the
# run diverged or no object has that size, and so is the time of a run that was resumed.
Run = dict[str, Any]
_TEST_SETTINGS = ('test_dataloader', 'test_evaluator')  # Training does not read them.


def folder_for(variant: Variant, work_dir: Path) -> Path:
    """A folder named after the variant. The checksum keeps apart names that differ in symbols."""
    words = re.sub(r'[^A-Za-z0-9.]+', '_', variant.name).strip('_')[:120]
    return work_dir / f'{words}_{zlib.crc32(variant.name.encode()) % 0x10000:04x}'


def model_of(variant: Variant, seed: int, work_dir: Path) -> Path:
    """Where `train` leaves the weights."""
    return folder_for(variant, work_dir) / f'seed_{seed}' / 'model.pth'


def of_other_rows(variants: list[Variant], work_dir: Path) -> list[Path]:
    """The folders of an earlier table's runs, which a later one can take up again."""
    folders = {config.parents[1] for config in work_dir.glob('*/*/variant.py')}
    return sorted(folders - {folder_for(variant, work_dir) for variant in variants})


def train(variant: Variant, seed: int, work_dir: Path) -> Run:
    """Train one seed, or carry on with it, or read its result if it has finished.

    Raises:
        UserError: The folder holds a run with other settings, or training failed.
    """
    folder = model_of(variant, seed, work_dir).parent
    settings_file = folder / 'settings.json'
    result_file = folder / 'result.json'
    cfg = copy.deepcopy(variant.cfg)
    cfg.merge_from_dict({'randomness.seed': seed})
    settings = _as_json(cfg)
    if settings_file.exists():
        if keys := _differing(json.loads(settings_file.read_bytes()), settings):
            raise UserError(
                f'{folder} holds a run with other settings for {", ".join(keys)}. '
                'Choose another --work-dir.'
            )
    elif any(folder.glob('*')):
        raise UserError(f"{folder} holds files that are not a sweep's. Choose another --work-dir.")
    if result_file.exists():
        return json.loads(result_file.read_bytes())
    write_json(settings_file, settings)

    is_resumed = (folder / 'last_checkpoint').exists()
    flags = ['--resume'] if is_resumed else []
    start = time.monotonic()
    run: Run = dict(seed=seed, **dict.fromkeys(SCORES), seconds=None)
    if _retina('train', cfg, folder, *flags):
        run.update(_scores(folder), seconds=None if is_resumed else time.monotonic() - start)
    write_json(result_file, run)
    return run


def score_trained(variant: Variant, run: Run, work_dir: Path) -> Run:
    """The run, with its model's scores on the test data in place of its validation's.

    They are kept, and are read back while the test data's settings stay the same.
    """
    model = model_of(variant, run['seed'], work_dir)
    folder = model.with_name('test')
    result_file = folder / 'result.json'
    all_settings = _as_json(variant.cfg)
    settings = {key: all_settings.get(key) for key in _TEST_SETTINGS}
    result = json.loads(result_file.read_bytes()) if result_file.exists() else {}
    if result.get('settings') != settings:
        result = dict(settings=settings, scores=_test(variant.cfg, str(model), folder))
        write_json(result_file, result)
    return {**run, **result['scores']}


def score_checkpoint(variant: Variant, work_dir: Path) -> Run:
    """Score the variant's checkpoint on its test data."""
    scores = _test(variant.cfg, str(variant.checkpoint), folder_for(variant, work_dir) / 'test')
    return dict(seed=0, **scores, seconds=None)


def _test(cfg: Config, model: str, folder: Path) -> dict[str, float | None]:
    size = input_of(cfg).size  # Or the checkpoint's own would win.
    flags = ['--image-size', str(size)] if size else []
    _retina('test', cfg, folder, model, *flags)
    return _scores(folder)


def _as_json(cfg: Config) -> dict[str, Any]:
    return json.loads(json.dumps(cfg.to_dict(), default=plain))


def _differing(old: dict, new: dict) -> list[str]:
    """The top-level settings that differ, of those that training reads."""
    keys = []
    for key in {**old, **new}:
        values = old.get(key), new.get(key)
        is_unread = key in _TEST_SETTINGS or any(map(_is_sweep_variable, values))
        if not is_unread and old.get(key) != new.get(key):
            keys.append(key)
    return keys


def _is_sweep_variable(value: object) -> bool:
    """A sweep's file keeps its rows' changes in dicts of dotted keys."""
    return isinstance(value, dict) and any('.' in key for key in value)


def _scores(folder: Path) -> dict[str, float | None]:
    metrics = json.loads((folder / 'metrics.json').read_bytes())
    scores = {key: metric_named(metrics, name, -1) for key, name in SCORES.items()}
    if scores['ap'] < 0:
        raise UserError(f'{folder / "metrics.json"} has no box AP. Use --data, or RetinaMetric.')
    return {key: None if value < 0 else value for key, value in scores.items()}


def _retina(command: str, cfg: Config, folder: Path, *arguments: str) -> bool:
    """Run a command on `cfg`. False means that training diverged, which is a result too."""
    config, log = folder / 'variant.py', folder / 'output.log'
    with atomic_write(config) as file:
        file.write(cfg.pretty_text.encode())
    line = [sys.executable, '-m', 'retina_plugin', command, str(config), *arguments]
    line += ['--work-dir', str(folder)]
    # It must find the `custom_imports` that this process found.
    env = {**os.environ, 'PYTHONPATH': os.pathsep.join(map(os.path.abspath, sys.path))}
    earlier = set(folder.glob(f'*/{DIVERGED}'))
    with open(log, 'wb') as output:
        status = subprocess.call(line, stdout=output, stderr=output, env=env)
    if status and set(folder.glob(f'*/{DIVERGED}')) == earlier:
        _, said, rest = f'\n{log.read_text(errors="replace").strip()}'.rpartition('\nerror: ')
        why = rest if said else rest.rpartition('\n')[2]
        raise UserError(f'{why}\n`retina {command}` stopped with status {status}. See {log}')
    return not status
