import logging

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


def test_each_steps_figures_stay_off_the_console(capsys):
    logger = logging.Logger('console')
    logger.addHandler(logging.StreamHandler())
    shorten_console(logger)
    logger.info('Epoch(train) [1][20/87]    eta: 0:00:05  time: 0.0753')
    logger.info('Iter(test) [ 20/872]    eta: 0:00:21  time: 0.0753')
    logger.info('Loaded a.pth.')
    logger.warning('Mind this.')
    assert capsys.readouterr().err.splitlines() == ['Loaded a.pth.', 'warning: Mind this.']
