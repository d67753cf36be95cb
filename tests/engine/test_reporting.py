import io
import logging
from unittest import mock

import pytest

from retina_plugin.engine.console import shorten_console
from retina_plugin.engine.hooks.curves import Chart


def test_the_chart_grows_with_the_run():
    chart, history = Chart(), {'train': [{'step': 1, 'loss': 2.0}], 'val': []}
    chart.update(history)
    history['train'].append({'step': 50, 'loss': 9.0})
    history['val'].append({'step': 50, 'val_loss': 1.0, 'coco/bbox_mAP': 0.3})
    chart.update(history)
    loss, ap = chart.figure.axes
    drawn = {line.get_label(): line.get_xydata().tolist() for line in (*loss.lines, *ap.lines)}
    assert drawn == {'training': [[1, 2], [50, 9]], 'validation': [[50, 1]], 'AP': [[50, 0.3]]}
    assert loss.get_ylim()[0] == 0 and loss.get_ylim()[1] > 9 and ap.get_xlim()[1] > 50


class Stream(io.StringIO):
    is_terminal = False

    def isatty(self):
        return self.is_terminal


@pytest.mark.parametrize('is_terminal', [True, False])
def test_a_pipe_gets_each_steps_figures_and_a_terminal_does_not(is_terminal, monkeypatch):
    stream = Stream()
    stream.is_terminal = is_terminal
    logger = logging.Logger('console')
    logger.addHandler(logging.StreamHandler(stream))
    shorten_console(logger)
    steps = [
        'Epoch(train) [1][20/87]  lr: 1.0e-03  eta: 0:00:05  time: 0.0753',
        'Iter(test) [ 20/872]    eta: 0:00:21  time: 0.0753',
    ]
    for line in (*steps, 'Epoch(val) [1][5/5]    coco/bbox_mAP: 0.1', 'Loaded a.pth.'):
        logger.info(line)
    logger.warning('Mind this.')
    expected = [] if is_terminal else steps
    assert stream.getvalue().splitlines() == [*expected, 'Loaded a.pth.', 'warning: Mind this.']


def test_a_pipe_that_its_reader_has_closed_gets_no_traceback(capsys):
    stream = Stream()
    stream.write = mock.Mock(side_effect=BrokenPipeError)
    logger = logging.Logger('console')
    logger.addHandler(logging.StreamHandler(stream))
    shorten_console(logger)
    logger.info('Loaded a.pth.')
    assert stream.write.called and not capsys.readouterr().err
