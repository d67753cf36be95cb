"""An option is declared once, and its flag, keyword, help and check follow."""

import inspect
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import retina_plugin as rp
from retina_plugin.commands import calls
from retina_plugin.commands.cli import main, parse
from retina_plugin.commands.records import RECORDS
from retina_plugin.commands.records.train import Train
from retina_plugin.options import option, whole


@dataclass(frozen=True)
class Patient(Train):
    """Train, with one more option."""

    stop_after: int = option('Give up after 100% idle epochs.', whole(), 3)

    def run(self):
        """Gives what it was asked."""
        return self.config, self.stop_after


def test_a_new_field_is_a_flag_and_a_keyword_with_help_and_a_check(capsys):
    call = calls.call_for(Patient, 'patient')
    assert parse(Patient, ['a.py', '--stop-after', '5']).run() == ('a.py', 5)
    assert call('a.py', stop_after=5) == ('a.py', 5) and call() == (None, 3)
    assert inspect.signature(call).parameters['stop_after'].default == 3
    assert 'stop_after: Give up after 100% idle epochs.' in call.__doc__
    with pytest.raises(SystemExit):
        parse(Patient, ['--help'])
    assert 'Give up after 100% idle epochs. Default: 3.' in capsys.readouterr().out
    with pytest.raises(rp.UserError, match='--stop-after must be a whole number'):
        call(stop_after=0)
    with pytest.raises(rp.UserError, match="Did you mean 'stop_after'"):
        call(stop_afer=2)


@pytest.mark.parametrize('name', RECORDS)
def test_help_lists_every_option(name, capsys):
    with pytest.raises(SystemExit, match='0'):
        main([name, '--help'])
    text = ''.join(capsys.readouterr().out.split())
    for key, each in RECORDS[name].options().items():
        assert (''.join(each.help.split()) in text) == (key != 'local_rank')


@pytest.mark.parametrize(
    ('line', 'call'),
    [
        ('train --epochs 0', lambda: rp.train(epochs=0)),
        ('train --epochs 1.5', lambda: rp.train(epochs=1.5)),
        ('train --augment wild', lambda: rp.train(augment='wild')),
        ('train --tile 8', lambda: rp.train(tile=8)),
        ('train --images here', lambda: rp.train(images='here')),
        ('check demo --format xls', lambda: rp.check('demo', format='xls')),
        ('check demo --bands 1,2', lambda: rp.check('demo', bands='1,2')),
        ('test m --wait-time long', lambda: rp.evaluate('m', wait_time='long')),
        ('export m --out m.onnx --shape 8 64', lambda: rp.export('m', 'm.onnx', shape=[8, 64])),
        (
            'predict m a --out b --threshold x',
            lambda: rp.save_predictions('m', 'a', 'b', threshold='x'),
        ),
    ],
)
def test_a_flag_and_its_keyword_are_refused_alike(line, call, capsys):
    with pytest.raises(rp.UserError, match=line.split('--')[-1].split()[0]) as refusal:
        call()
    assert main(line.split()) == 1
    assert capsys.readouterr().err == f'error: {refusal.value}\n'


@pytest.mark.parametrize(
    ('line', 'keywords'),
    [
        ('test m.pth', dict(model=Path('m.pth'))),
        ('test c.py --tta m.pth', dict(config='c.py', model='m.pth', tta=True)),
        ('check a b --data c --format COCO', dict(data=['a', 'b', Path('c')], format='coco')),
        (
            'train --data a --rename x=y --seed 0',
            dict(data='a', rename={'x': 'y'}, seed=np.int8(0)),
        ),
        ('train --resume --bands 3,2,1', dict(resume=True, bands=[3, 2, 1])),
        (  # All the flags of MMDetection's tools/train.py.
            'train c.py --work-dir w --amp --auto-scale-lr --resume e.pth --launcher slurm '
            '--local_rank 1 --cfg-options a.b=[1,2] c=None',
            dict(config='c.py', work_dir='w', amp=True, auto_scale_lr=True, resume='e.pth')
            | dict(launcher='slurm', local_rank=1, cfg_options={'a.b': [1, 2], 'c': None}),
        ),
        (
            'test c.py m --out a.pkl --show --show-dir d --wait-time .5 --local-rank=1',
            dict(config='c.py', model='m', out='a.pkl', show=True, show_dir='d', wait_time=0.5)
            | dict(local_rank=1),
        ),
        (
            'predict m a b --out o --threshold all --class-threshold a=b=.5',
            dict(checkpoint='m', inputs=iter('ab'), out='o', threshold='all')
            | dict(class_thresholds={'a=b': 0.5}),
        ),
        (
            'benchmark a b --checkpoints - m --seeds 1 2',
            dict(configs=['a', 'b'], checkpoints=['-', 'm'], seeds=range(1, 3)),
        ),
    ],
)
def test_words_and_keywords_give_one_record(line, keywords):
    name, *words = line.split()
    assert parse(RECORDS[name], words) == RECORDS[name](**keywords)


@pytest.mark.parametrize(
    ('call', 'names'),
    [
        (rp.check, ['data']),
        (rp.Detector, ['checkpoint']),
        (rp.train, ['config']),
        (rp.evaluate, ['model']),
        (rp.save_predictions, ['checkpoint', 'inputs', 'out']),
        (rp.export, ['checkpoint', 'out']),
        (rp.import_weights, ['source', 'out']),
    ],
)
def test_what_a_call_takes_by_position(call, names):
    parameters = inspect.signature(call).parameters.values()
    assert [each.name for each in parameters if each.kind != each.KEYWORD_ONLY] == names


@pytest.mark.parametrize(
    ('call', 'message'),
    [
        (lambda: rp.import_weights('m.pth'), "missing a required argument: 'out'"),
        (lambda: rp.evaluate(None), 'model must be a path, not None'),
        (lambda: rp.train('c.py', 'data'), 'too many positional arguments'),
        (lambda: rp.train(amp='no'), "--amp must be True or False, not 'no'"),
        (lambda: rp.train(epochs=True), '--epochs must be a whole number'),
        (lambda: rp.check('demo', json=True), "no option 'json'"),
        (lambda: rp.save_predictions('m', 'a', 'b', class_threshold=0.5), 'CLASS=SCORE'),
    ],
)
def test_a_mistaken_call_is_explained(call, message):
    with pytest.raises(rp.UserError, match=message):
        call()
