"""What `retina doctor` found out about a machine, as text and as JSON."""

import json
import math
from dataclasses import asdict, dataclass

from retina_plugin.benchmarking.doctor.paces import COCO_SIZE, Pace
from retina_plugin.benchmarking.doctor.trials import Trial

OURS = 'ours'  # The main config.
DEFAULT = 'default recipe'


@dataclass(frozen=True)
class Device:
    """One device's results.

    Attributes:
        choices: Sentences on the precision and the batch that the main config would train with.
        coco_epoch_hours: For the main config's steps, without loading or validation.
    """

    name: str
    description: str
    fast_paths: dict[str, bool]
    trials: list[Trial]
    paces: list[Pace]
    choices: list[str]
    coco_epoch_hours: float | None

    @property
    def ok(self) -> bool:
        """Whether every trial agreed, and our models trained. A peer may well not fit."""
        ours = [pace for pace in self.paces if pace.contender in (OURS, DEFAULT)]
        all_trained = not any(pace.problem for pace in ours)
        return all_trained and all(trial.agrees for trial in self.trials)

    def lines(self) -> list[str]:
        paths_on = [name for name, is_on in self.fast_paths.items() if is_on]
        paths_off = [name for name, is_on in self.fast_paths.items() if not is_on]
        lines = [
            f'Fast paths on: {", ".join(paths_on)}',
            f'Off: {", ".join(paths_off)}',
            *self.choices,
            'Against the readable version:',
            *map(_trial_row, self.trials),
            'Training, with ResNet-50 in all but the default recipe:',
            *map(_pace_row, self.paces),
        ]
        if self.coco_epoch_hours is not None:
            digits = 0 if self.coco_epoch_hours >= 10 else 1
            lines.append(
                f'A COCO epoch would take about {self.coco_epoch_hours:,.{digits}f} hours here, at '
                f'{COCO_SIZE[0]} x {COCO_SIZE[1]}, not counting loading or validation.'
            )
        return [f'On {self.description}', *(f'  {line}' for line in lines)]


@dataclass(frozen=True)
class Diagnosis:
    """It prints as the command's text."""

    versions: dict[str, str]
    devices: list[Device]
    notes: list[str]

    @property
    def ok(self) -> bool:
        """Whether every device passed."""
        return all(device.ok for device in self.devices)

    def as_json(self) -> str:
        """An infinite error is written as null."""
        content = asdict(self)
        for device in content['devices']:
            for trial in device['trials']:
                if trial['error'] == math.inf:
                    trial['error'] = None
        return json.dumps({'ok': self.ok, **content}, indent=2)

    def __str__(self) -> str:
        lines = [', '.join(f'{name} {version}' for name, version in self.versions.items())]
        for device in self.devices:
            lines += ['', *device.lines()]
        verdict = 'Everything agrees with the readable version.'
        if not self.ok:
            verdict = 'Something FAILED. Please put this output in a bug report.'
        return '\n'.join([*lines, '', *self.notes, verdict])


def _trial_row(trial: Trial) -> str:
    row = f'  {trial.part:15}{trial.precision:9} {"ok" if trial.agrees else "FAILED":7}'
    if trial.problem:
        return row + trial.problem
    row += f'error {trial.error:.1e}'
    if trial.ms is None or trial.stock_ms is None:
        return row
    ratio = trial.stock_ms / trial.ms
    return f'{row} {trial.ms:7.1f} ms, stock {trial.stock_ms:7.1f} ms {ratio:5.1f}x'


def _pace_row(pace: Pace) -> str:
    height, width = pace.size
    row = f'  {pace.contender:15}{pace.precision:9}{pace.batch_size:3} of {height} x {width}: '
    if pace.problem:
        return row + pace.problem
    row += f'{pace.images_per_second:5.1f} images a second, {pace.operations:5,} operations a step'
    return row if pace.idle is None else f'{row}, card idle {pace.idle:.0%} of the time'
