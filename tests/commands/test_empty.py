"""`test --empty`."""

import csv
import json
import shutil
from collections import Counter

import pytest
from helpers.deploy import save_lively_model
from helpers.empty import write_empty

import retina_plugin as rp
from retina_plugin.commands.cli import main

RATE = 'coco/false_alarms_per_image'


@pytest.fixture(scope='module')
def empty(tmp_path_factory):
    return write_empty(tmp_path_factory.mktemp('empty'), 10)


@pytest.fixture(scope='module')
def model(project, empty, tmp_path_factory):
    """It has trained on 8 of them."""
    work = tmp_path_factory.mktemp('with_empty')
    return rp.train(project.config, data=project.data, empty=empty, work_dir=work).model


def kinds(folder):
    with open(folder / 'errors.csv', encoding='utf-8-sig') as file:
        return Counter(row['kind'] for row in csv.DictReader(file))


def test_it_counts_what_predict_draws_with_no_other_data(tmp_path, capsys):
    path = tmp_path / 'model.pth'
    save_lively_model(path, classes=('<b>cat', 'dog', 'owl'), thresholds={'<b>cat': 0.2}, bias=-2)
    folder = write_empty(tmp_path / 'a', 2)
    other = write_empty(tmp_path / 'b' / 'below', 1, seed=1)
    (other / 'broken.jpg').write_bytes(b'not a picture')
    files = sorted(tmp_path.glob('**/empty*.png'))
    drawn = Counter(name for each in rp.Detector(path)(files) for name in each.names)
    assert drawn['<b>cat']

    words = [
        'test',
        path,
        '--empty',
        folder,
        '--empty',
        other.parent,
        '--work-dir',
        tmp_path / 'out',
    ]
    assert main(list(map(str, words))) == 0
    assert json.loads((tmp_path / 'out/metrics.json').read_text()) == {
        RATE: drawn.total() / 3,
        **{f'{RATE}/{name}': drawn[name] / 3 for name in ('<b>cat', 'dog', 'owl')},
    }
    assert kinds(tmp_path / 'out') == {'false_alarm': drawn.total()}
    page = (tmp_path / 'out/errors.html').read_text()
    assert page.count('<image ') == min(drawn.total(), 60)
    assert '&lt;b&gt;cat' in page and '<b>' not in page and 'Confusion' not in page
    said = capsys.readouterr().out
    assert f'False alarms: {drawn.total() / 3:.3f} an image' in said and 'broken.jpg' in said


@pytest.mark.parametrize('file', ['model.pth', 'model.onnx'])
def test_those_that_were_trained_on_are_left_out(model, empty, file, tmp_path):
    scored = model if file == 'model.pth' else rp.export(model, tmp_path / file).path
    result = rp.evaluate(scored, empty=empty, work_dir=tmp_path / 'out')
    assert len(result.false_alarms.results) == 2
    assert 'Left out 8 of the 10 empty images, as the model trained on them' in str(result)
    assert result.metrics[RATE] == json.loads(model.with_name('metrics.json').read_text())[RATE]


def test_beside_data_it_adds_to_the_scores_and_changes_none(project, model, tmp_path):
    folder = write_empty(tmp_path / 'new', 2, seed=5)
    shutil.copy(project.data / 'test/test0.png', folder / 'copy.png')
    alone = rp.evaluate(model, data=project.data, work_dir=tmp_path / 'out')
    before = kinds(tmp_path / 'out')
    both = rp.evaluate(model, data=project.data, empty=folder, work_dir=tmp_path / 'out')
    assert {k: v for k, v in both.metrics.items() if RATE not in k} == alone.metrics
    assert kinds(tmp_path / 'out') == before + Counter(false_alarm=both.false_alarms.count)
    assert len(both.false_alarms.results) == 2 and 'copy.png is ' in str(both)
    page = (tmp_path / 'out/errors.html').read_text()
    assert 'Confusion matrix' in page and 'False alarms in empty images' in page


def test_what_cannot_be_counted_is_refused(model, empty, tmp_path):
    (tmp_path / 'bare').mkdir()
    for keywords, message in (
        (dict(empty=tmp_path / 'nowhere'), 'there is no folder'),
        (dict(empty=tmp_path / 'bare'), 'There are no images'),
        (dict(empty=empty, tta=True), 'has no --tta'),
        (dict(empty=empty, split='val'), '--split needs --data'),
    ):
        with pytest.raises(rp.UserError, match=message):
            rp.evaluate(model, work_dir=tmp_path / 'out', **keywords)
