"""`retina analyze`: the focal loss paper's figures."""

from pathlib import Path

from mmengine import DefaultScope, MMLogger
from mmengine.device import get_device

from retina_plugin.benchmarking import figures, margins
from retina_plugin.commands.records.analyze import Analyze
from retina_plugin.commands.report import Report
from retina_plugin.compat.device import use_device
from retina_plugin.data.labels.options import DataOptions
from retina_plugin.errors import UserError
from retina_plugin.files import write_json
from retina_plugin.modelfile.file import load_model
from retina_plugin.outputs import Outputs
from retina_plugin.progress import progress

_FILES = ('analysis.json', 'loss_curves.png', 'cumulative_loss.png', 'initial_shares.png')


def run(options: Analyze) -> Report:
    if not options.data:
        raise UserError('Give the labelled images to analyse the model on, with --data PATH.')
    MMLogger.get_current_instance().setLevel('WARNING')
    numbers, curves, cumulative, initial = (Path(options.out, name) for name in _FILES)
    inputs = [options.checkpoint, options.config, *options.data]
    with use_device(options.device), Outputs(options.out, 'analyze', _FILES, inputs=inputs):
        model = load_model(options.checkpoint, options.config)
        with DefaultScope.overwrite_default_scope('mmdet'):
            source = dict(data_root=list(options.data), **options.given(DataOptions))
            data = margins.labelled_images(model, split=options.split, **source)
            count = min(options.max_images, len(data))
            samples = (data[i * len(data) // count] for i in progress('Scoring', range(count)))
            found = margins.collect(model, samples, get_device())
        figures.draw_loss_curves(curves)
        values = {
            'images': count,
            'loss_in_hardest': figures.draw_cumulative_loss(found['trained'], cumulative),
            'initial_object_share': figures.draw_initial_shares(found, initial),
        }
        write_json(numbers, values)
    source_text = f'{count} of {len(data)} {options.split} images'
    return Report(values, f'Drew three figures from {source_text}, in {options.out}')
