import json
from unittest import mock

import pytest
import torch
from helpers.engine import NETWORK

from retina_plugin.benchmarking.doctor import diagnosis, paces, trials
from retina_plugin.commands.cli import main
from retina_plugin.ops.fast import focal_sum


@pytest.fixture(autouse=True)
def narrow_networks(tmp_path, monkeypatch):
    paths = tmp_path / 'ours.py', tmp_path / 'stock.py'
    for path, base in zip(paths, (f'retina_plugin::{trials.OURS}.py', trials.STOCK)):
        path.write_text(f'_base_ = {base!r}\n{NETWORK}')
    monkeypatch.setattr(diagnosis, 'Contenders', lambda: trials.Contenders(*paths))
    monkeypatch.setitem(diagnosis._TIMING, 'cpu', ((64, 64), 1))


def test_a_sound_machine_passes(capsys):
    assert main(['doctor', '--json']) == 0
    report = json.loads(capsys.readouterr().out)
    assert report['ok'] and report['versions']['torch'] == torch.__version__.partition('+')[0]
    assert len(report['devices']) == 1 + torch.cuda.device_count()
    first = report['devices'][0]['trials'][:3]
    assert [trial['part'] for trial in first] == ['loss', 'assigner', 'step']
    assert all(trial['ms'] > 0 < trial['stock_ms'] for trial in first)
    timed = report['devices'][0]['paces']
    assert [pace['contender'] for pace in timed] == ['ours', 'stock', 'torchvision']
    assert all(pace['images_per_second'] > 0 and pace['operations'] > 300 for pace in timed)


@pytest.mark.parametrize('factor', [1.05, float('nan'), None])
def test_a_loss_that_is_wrong_or_crashes_fails(monkeypatch, capsys, factor):
    right = focal_sum.blockwise_sum
    untimed = [paces.Pace('ours', 'float32', problem='not timed')]
    monkeypatch.setattr(trials.Contenders, 'paces', lambda *given: untimed)
    monkeypatch.setattr(focal_sum, 'blockwise_sum', lambda *given: right(*given) * factor)
    assert main(['doctor']) == 1
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines() if 'float32' in line]
    assert [row[2] for row in rows[:3]] == ['FAILED', 'ok', 'FAILED']


def test_the_idle_share_is_the_cards_work_against_the_time_without_a_profiler(monkeypatch):
    monkeypatch.setattr(paces, 'seconds', lambda work: 0.5)
    monkeypatch.setattr(paces, 'busy_seconds', lambda work: 0.125)
    steps = dict(huge=mock.Mock(side_effect=MemoryError('full')), ours=lambda: torch.ones(2) + 1)
    huge, ours = paces.paces(steps, 2, 'float16', 3, on_card=True)
    assert huge.problem == 'MemoryError: full'
    assert diagnosis._pace_row(ours).split(maxsplit=1)[1] == (
        '20.0 images a second,     2 operations a step, card idle 75% of the time'
    )


@pytest.mark.gpu
def test_a_card_replays_and_reports_its_idle_share():
    card = diagnosis.diagnose().devices[1]
    assert all(trial.agrees for trial in card.trials) and card.trials[3].part == 'replay'
    assert len(card.paces) == 4 and all(0 <= pace.idle < 1 for pace in card.paces)
