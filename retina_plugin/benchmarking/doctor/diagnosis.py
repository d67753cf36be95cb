"""What `retina doctor` finds out about a machine."""

import json
import math
import platform
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata

import torch
from mmengine import DefaultScope

from retina_plugin.about import VERSION
from retina_plugin.benchmarking.doctor.paces import Pace
from retina_plugin.benchmarking.doctor.trials import Contenders, Trial
from retina_plugin.compat import installation
from retina_plugin.compat.device import describe_device, use_device, why_no_gpu
from retina_plugin.compat.training import fastest_precision, is_bfloat16_faster
from retina_plugin.errors import UserError
from retina_plugin.ops.fast.focal_sum import has_kernel

_LIBRARIES = (
    *('torch', 'torchvision', 'triton', *installation.DISTRIBUTIONS),
    *('numpy', 'pillow', 'timm', 'onnx', 'rasterio', 'av'),
)
# The images that are timed, and how often.
_TIMING = {'cpu': ((192, 256), 2), 'cuda': ((800, 1344), 10)}


@dataclass(frozen=True)
class Device:
    """One device's trials, on two images of `timed_size`."""

    name: str
    description: str
    fast_paths: dict[str, bool]
    timed_size: tuple[int, int]
    trials: list[Trial]
    paces: list[Pace]


@dataclass(frozen=True)
class Diagnosis:
    """It prints as the command's text."""

    versions: dict[str, str]
    devices: list[Device]
    notes: list[str]

    @property
    def ok(self) -> bool:
        """Whether every trial agreed."""
        return all(trial.agrees for device in self.devices for trial in device.trials)

    def as_json(self) -> str:
        """An infinite error is written as null."""
        content = asdict(self)
        for trial in (each for device in content['devices'] for each in device['trials']):
            trial['error'] = None if trial['error'] == math.inf else trial['error']
        return json.dumps({'ok': self.ok, **content}, indent=2)

    def __str__(self) -> str:
        lines = [', '.join(f'{name} {version}' for name, version in self.versions.items())]
        for device in self.devices:
            on, off = (
                ', '.join(name for name, used in device.fast_paths.items() if used == wanted)
                for wanted in (True, False)
            )
            height, width = device.timed_size
            lines += ['', f'On {device.description}', f'  Fast paths on: {on}', f'  Off: {off}']
            lines.append(f'  Times are for ResNet-50 on {height} x {width} images, beside stock.')
            lines += map(_row, device.trials)
            lines.append(f'  Training on batches of 2, in {device.paces[0].precision}:')
            lines += map(_pace_row, device.paces)
        verdict = 'Everything agrees with the readable version.'
        if not self.ok:
            verdict = 'Something FAILED. Please put this output in a bug report.'
        return '\n'.join([*lines, '', *self.notes, verdict])


def diagnose() -> Diagnosis:
    """Try the CPU and each NVIDIA GPU. Nothing is downloaded or written."""
    devices, notes = [], [why_no_gpu(), installation.advice(list(installation.clashes()))]
    with (
        warnings.catch_warnings(record=True) as caught,
        DefaultScope.overwrite_default_scope('mmdet'),
    ):
        contenders = Contenders()
        for name in ('cpu', *(f'cuda:{index}' for index in range(torch.cuda.device_count()))):
            try:
                with use_device(name):
                    devices.append(_examine(name, contenders))
            except UserError as error:
                notes.append(str(error))
    notes += [str(each.message) for each in caught if 'Triton' in str(each.message)]
    return Diagnosis(dict(_versions()), devices, [note for note in notes if note])


def _examine(name: str, contenders: Contenders) -> Device:
    kind = name.partition(':')[0]
    precisions = ['float32', *['float16'] * (kind == 'cuda')]
    precisions += ['bfloat16'] * is_bfloat16_faster(kind)
    size, repeats = _TIMING[kind]
    trials = [one for each in precisions for one in contenders.trials(name, each, size, repeats)]
    kernel = has_kernel(torch.device(name))
    paths = {
        'channels-last': True,
        'one-pass loss': kind == 'cpu' or kernel,
        'Triton kernel': kernel,
        'folded batch norm': True,
        'packed levels': kind == 'cuda',
        'sparse matching': kind == 'cpu',
        'sparse box subnet': kind == 'cpu',
        'bfloat16': 'bfloat16' in precisions,
    }
    paces = contenders.paces(name, fastest_precision(kind), size, repeats)
    return Device(name, describe_device(), paths, size, trials, paces)


def _versions() -> Iterator[tuple[str, str]]:
    yield 'retina-plugin', VERSION
    yield 'Python', platform.python_version()
    yield platform.system(), platform.release()
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            yield name, metadata.version(name)
    if torch.version.cuda:
        yield 'CUDA', torch.version.cuda


def _row(trial: Trial) -> str:
    start = f'  {trial.part:9}{trial.precision:9} {"ok" if trial.agrees else "FAILED":7}'
    if trial.ms is None or trial.stock_ms is None:
        return f'{start}{trial.problem}'
    return (
        f'{start}error {trial.error:<8.1e}{trial.ms:8.1f} ms, stock {trial.stock_ms:7.1f} ms'
        f'{trial.stock_ms / trial.ms:6.1f}x'
    )


def _pace_row(pace: Pace) -> str:
    if pace.problem:
        return f'  {pace.contender:19}{pace.problem}'
    idle = '' if pace.idle is None else f', card idle {pace.idle:.0%} of the time'
    return (
        f'  {pace.contender:19}{pace.images_per_second:7.1f} images a second, '
        f'{pace.operations:5,} operations a step{idle}'
    )
