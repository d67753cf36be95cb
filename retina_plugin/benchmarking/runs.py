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
from retina_plugin.engine.hooks.best_model import metric_named
from retina_plugin.engine.running import DIVERGED
from retina_plugin.errors import UserError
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
    cfg = copy.deepcopy(variant.cfg)
    cfg.merge_from_dict({'randomness.seed': seed})
    settings, result = folder / 'settings.json', folder / 'result.json'
    wanted = json.loads(json.dumps(cfg.to_dict(), default=plain))
    if not settings.exists() and any(folder.glob('*')):
        raise UserError(f"{folder} holds files that are not a sweep's. Choose another --work-dir.")
    if settings.exists() and (keys := _differing(json.loads(settings.read_bytes()), wanted)):
        raise UserError(
            f'{folder} holds a run with other settings for {", ".join(keys)}. '
            'Choose another --work-dir.'
        )
    if result.exists():
        return json.loads(result.read_bytes())
    write_json(settings, wanted)

    resumed, start = (folder / 'last_checkpoint').exists(), time.monotonic()
    run: Run = dict(seed=seed, **dict.fromkeys(SCORES), seconds=None)
    if _retina('train', cfg, folder, *(['--resume'] if resumed else [])):
        run.update(_scores(folder), seconds=None if resumed else time.monotonic() - start)
    write_json(result, run)
    return run


def score(variant: Variant, work_dir: Path) -> Run:
    """Score the variant's checkpoint on its test data."""
    folder = folder_for(variant, work_dir) / 'test'
    size = input_of(variant.cfg).size  # Or the checkpoint's own would win.
    flags = ['--image-size', str(size)] if size else []
    _retina('test', variant.cfg, folder, str(variant.checkpoint), *flags)
    return dict(seed=0, **_scores(folder), seconds=None)


def _differing(old: dict, new: dict) -> list[str]:
    """The top-level settings that differ. A dict of dotted keys is a sweep's own variable."""

    def is_change(value: object) -> bool:
        return isinstance(value, dict) and any('.' in key for key in value)

    pairs = {key: (old.get(key), new.get(key)) for key in {**old, **new}}
    return [key for key, (a, b) in pairs.items() if a != b and not (is_change(a) or is_change(b))]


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
