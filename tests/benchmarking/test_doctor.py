import json
from unittest import mock

import pytest
import torch
from helpers.engine import NETWORK

from retina_plugin.benchmarking.doctor import diagnosis, examining, paces
from retina_plugin.commands import doctor
from retina_plugin.commands.cli import main
from retina_plugin.engine.fitting.card import Card
from retina_plugin.ops.fast import focal_sum
from retina_plugin.ops.fast.paths import gpu_path

TRANSFORMER = """
model = dict(
    backbone=dict(name='test_vit', trained_blocks=1, tapped_blocks=(3, 4, 5), window=96),
    neck=dict(in_channels=[128, 256, 256], out_channels=32),
    bbox_head=dict(in_channels=32, feat_channels=32, stacked_convs=1),
)
optim_wrapper = dict(dtype='float32')
"""


@pytest.fixture(autouse=True)
def narrow_networks(tmp_path, monkeypatch):
    configs = {
        'MAIN_CONFIG': (f'retina_plugin::{doctor.MAIN_CONFIG}.py', NETWORK),
        'DEFAULT_CONFIG': (f'retina_plugin::{doctor.DEFAULT_CONFIG}.py', TRANSFORMER),
        'STOCK_CONFIG': (doctor.STOCK_CONFIG, NETWORK),
    }
    for name, (base, changes) in configs.items():
        path = tmp_path / f'{name.lower()}.py'
        path.write_text(f'_base_ = {base!r}\n{changes}')
        monkeypatch.setattr(doctor, name, str(path))
    monkeypatch.setattr(examining, '_CPU_SIZE', (64, 64))
    monkeypatch.setattr(examining, '_CPU_REPEATS', 1)


@pytest.fixture
def no_peer(monkeypatch):
    """torchvision's network can't be narrowed, so it stands for a peer that does not fit."""
    monkeypatch.setattr(examining, '_torchvision_step', mock.Mock(side_effect=MemoryError('full')))


def test_a_sound_machine_passes(capsys):
    assert main(['doctor', '--json']) == 0
    report = json.loads(capsys.readouterr().out)
    assert report['ok'] and report['versions']['torch'] == torch.__version__.partition('+')[0]
    assert len(report['devices']) == 1 + torch.cuda.device_count()
    cpu = report['devices'][0]
    parts = [trial['part'] for trial in cpu['trials']]
    assert parts == ['loss', 'assigner', 'step', 'default recipe']
    assert all(trial['ms'] > 0 < trial['stock_ms'] for trial in cpu['trials'][:2])
    batches = {pace['contender']: pace['batch_size'] for pace in cpu['paces']}
    assert batches == {'ours': 2, 'stock': 2, 'torchvision': 2, 'default recipe': 4}
    assert all(pace['images_per_second'] > 0 and pace['operations'] > 300 for pace in cpu['paces'])
    assert cpu['coco_epoch_hours'] > 0


@pytest.mark.parametrize('factor', [1.05, float('nan'), None])
def test_a_loss_that_is_wrong_or_crashes_fails(monkeypatch, capsys, factor):
    right = focal_sum.blockwise_sum
    untimed = paces.Pace('ours', 'untimed', 2, (64, 64), images_per_second=1, operations=1)
    monkeypatch.setattr(examining, 'timed', lambda *given: untimed)
    monkeypatch.setattr(focal_sum, 'blockwise_sum', lambda *given: right(*given) * factor)
    assert main(['doctor']) == 1
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines() if 'float32' in line]
    assert [row[2] for row in rows[:3]] == ['FAILED', 'ok', 'FAILED']


def test_it_tries_the_batch_the_precision_and_the_layout_that_a_card_gets(monkeypatch, no_peer):
    class RoomyCard(Card):
        device = 'cpu'
        name = 'a stand-in'
        fastest_precision = 'float16'

        def usable_memory(self):
            return 10**12

        def peak_memory(self, work):
            return 0

    monkeypatch.setattr(examining, 'current_card', RoomyCard)
    with gpu_path():
        found = doctor.run(None)
    stand_in = found.devices[0]
    assert found.ok, str(found)
    steps = [trial.precision for trial in stand_in.trials if trial.part == 'step']
    assert steps == ['float32', 'float16']
    ours, stock, peer, _ = stand_in.paces
    assert (
        (ours.batch_size, ours.precision) == (stock.batch_size, stock.precision) == (16, 'float16')
    )
    assert peer.problem == 'MemoryError: full'
    assert stand_in.fast_paths['channels-last']
    assert 'Training in float16' in str(found) and 'A COCO epoch would take' in str(found)


def test_our_own_step_must_run():
    failed = paces.Pace('default recipe', 'float16', 4, (320, 320), problem='RuntimeError')
    assert not diagnosis.Device('cpu', 'a CPU', {}, [], [failed], [], None).ok


def test_the_idle_share_and_the_hours_of_an_epoch(monkeypatch):
    monkeypatch.setattr(paces, 'seconds', lambda work: 0.5)
    monkeypatch.setattr(paces, 'busy_seconds', lambda work: 0.125)
    quarter_size = paces.Pace('ours', 'float16', 2, (400, 672))
    pace = paces.timed(quarter_size, lambda: lambda: torch.ones(2) + 1, 3, on_card=True)
    assert diagnosis._pace_row(pace).partition(': ')[2] == (
        ' 20.0 images a second,     2 operations a step, card idle 75% of the time'
    )
    assert pace.coco_epoch_hours() == pytest.approx(6.57, abs=0.01)  # 118,287 at 5 a second.


@pytest.mark.gpu
def test_a_card_passes_and_reports_its_idle_share():
    card = doctor.run(None).devices[1]
    assert card.ok and all(0 <= pace.idle < 1 for pace in card.paces if not pace.problem)
