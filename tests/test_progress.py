"""Where stderr is a file or a pipe, progress comes as whole lines."""

import itertools

import pytest

from retina_plugin.messages import warn
from retina_plugin.progress import progress


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr('tqdm.std.time', lambda: now[0])
    return now


def test_a_long_job_gives_a_line_now_and_then_and_one_at_its_end(clock, capsys):
    for number in progress('Detecting', range(70)):
        clock[0] += 1
        if number == 10:
            warn('a.jpg is damaged')
    assert capsys.readouterr().err.split('\n') == [
        'Detecting: 2 of 70 (3%) in 00:02, 01:08 left',
        'warning: a.jpg is damaged',
        'Detecting: 32 of 70 (46%) in 00:32, 00:38 left',
        'Detecting: 62 of 70 (89%) in 01:02, 00:08 left',
        'Detecting: 70 of 70 (100%) in 01:10, 00:00 left',
        '',
    ]


def test_work_with_no_known_end_gives_its_count(clock, capsys):
    for _ in progress('Frames', itertools.repeat(None, 2)):
        clock[0] += 1
    assert capsys.readouterr().err == 'Frames: 2 in 00:02\n'


def test_a_short_job_says_nothing(clock, capsys):
    assert list(progress('Detecting', range(3))) == [0, 1, 2]
    assert not capsys.readouterr().err
