import json
import shutil
from html.parser import HTMLParser

import pytest
from helpers.datasets import (
    SPLITS,
    TRAIN,
    VAL,
    csv_text,
    write,
    write_coco,
    write_csv,
    write_images,
)

from retina_plugin.commands.cli import main


def check(capsys, *argv):
    """The status and the JSON, which must be all that is printed."""
    fixed_anchors = ['--config', 'retinanet_r50_fpn_focal', '--image-size', '133']
    status = main(['check', *fixed_anchors, *map(str, argv), '--json'])
    return status, json.loads(capsys.readouterr().out)


def examples(result, kind):
    return [line for one in result['findings'] if one['kind'] == kind for line in one['examples']]


def test_counts_and_findings_that_do_not_stop_training(tmp_path, capsys):
    grid = [('cat', x, y, x + 20, y + 20) for x in range(0, 55, 5) for y in range(0, 40, 4)]
    twins = [('cat', 4, 8, 7, 11), ('dog', 4, 8, 7, 11), ('dog', 9, 9, 9, 9)]
    write_csv(tmp_path, {'train': TRAIN | {'a': twins}, 'val': VAL | {'full': grid}})
    shutil.copy(tmp_path / 'images/b.jpg', tmp_path / 'images/e.jpg')
    status, result = check(capsys, tmp_path)
    assert (status, result['format'], result['classes']) == (0, 'csv', ['cat', 'dog'])
    assert result['splits'] == {
        'train': {'images': 3, 'boxes': 3, 'dropped': 1, 'by_class': {'cat': 1, 'dog': 2}},
        'val': {'images': 3, 'boxes': 113, 'dropped': 0, 'by_class': {'cat': 111, 'dog': 2}},
    }
    for kind, text in {
        'invalid_box': 'train.csv, line 3',
        'conflicting_box': "a.jpg is 'cat' and 'dog'",
        'unreached_box': '(4, 8, 7, 11)',
        'shared_image': 'e.jpg is a copy of',
    }.items():
        [example] = examples(result, kind)
        assert text in example
    assert not examples(result, 'crowded_image')
    config = tmp_path / 'few.py'
    config.write_text(
        "_base_ = 'mmdet::retinanet/retinanet_r18_fpn_1x_coco.py'\n"
        'model = dict(test_cfg=dict(max_per_img=105))'
    )
    [example] = examples(check(capsys, tmp_path, '--config', config)[1], 'crowded_image')
    assert 'full.jpg has 110; the cap is 105' in example


def test_data_with_no_splits_is_reported_under_all(tmp_path, capsys):
    write_images(tmp_path, TRAIN | VAL)
    status, result = check(capsys, write(tmp_path / 'boxes.csv', csv_text(TRAIN | VAL)))
    assert (status, list(result['splits']), result['splits']['all']['images']) == (0, ['all'], 5)
    assert examples(result, 'seeded_split')


@pytest.mark.parametrize(
    ('text', 'kind', 'message'),
    [
        ('gone.jpg,1,1,30,30,cat', 'cannot_train', '--images'),
        ('a.jpg,5,5,5,5,cat', 'cannot_train', 'no usable boxes'),
        ('a.jpg,0.1,0.1,0.5,0.5,cat', 'refused', 'normalised'),
    ],
)
def test_the_status_is_not_zero_when_training_cannot_go_ahead(
    tmp_path, capsys, text, kind, message
):
    write(write_csv(tmp_path) / 'train.csv', text)
    status, result = check(capsys, tmp_path, '--report', tmp_path / 'report')
    assert (status, result['can_train']) == (1, False)
    assert message in examples(result, kind)[0]


def test_pasting_the_suggested_anchors_gives_the_promised_coverage(tmp_path, capsys):
    poles = {f'p{i}': [('cat', x + i, 2, x + i + 7, 60) for x in (3, 25, 50)] for i in range(6)}
    write_csv(tmp_path / 'data', SPLITS | {'train': poles})
    anchors = check(capsys, tmp_path / 'data')[1]['anchors']
    suggestion = anchors['suggestion']
    assert anchors['coverage']['matched'] == 0
    assert suggestion['coverage']['matched'] > 0.9
    base = "_base_ = 'retina_plugin::retinanet_r50_fpn_focal.py'\n"
    config = write(tmp_path / 'mine.py', base + suggestion['config'])
    pasted = check(capsys, tmp_path / 'data', '--config', config)[1]['anchors']
    assert (pasted['coverage'], pasted['states']) == (suggestion['coverage'], suggestion['states'])


def test_names_stay_text_in_the_terminal_and_the_page(tmp_path, capsys):
    names = ['<script>alert(1)</script>', '[red]$x^$ {{7*7}} 猫\x1b[2J']
    scene = {'<i>"a': [(names[0], 4, 8, 36, 40), (names[1], 40, 9, 70, 50), (names[0], 9, 9, 9, 9)]}
    write_coco(tmp_path, {'train': scene, 'val': scene}, names)
    assert main(['check', str(tmp_path), '--image-size', '133', '--report', str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert '[red]$x^$ {{7*7}} 猫\\x1b[2J' in printed
    assert 'Training can go ahead' in printed
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed((tmp_path / 'index.html').read_text(encoding='utf-8'))
    assert not {'script', 'i'} & set(tags)
    assert (tags.count('img'), tags.count('rect')) == (1, 2)
    assert set(names) <= set(texts)


def test_a_rare_class_that_no_anchor_fits_is_not_hidden_by_a_common_one(tmp_path, capsys):
    dogs = [('dog', x, y, x + 24, y + 24) for x in (0, 14, 28, 42) for y in (0, 18, 36)]
    scene = {f'p{i}': [*dogs, ('cat', 67, 10 + i, 79, 22 + i)] for i in range(10)}
    result = check(capsys, write_csv(tmp_path, SPLITS | {'train': scene}))[1]
    assert result['anchors']['matched_by_class'] == {'cat': 0, 'dog': 1}
    assert "0.0% of the 'cat' boxes have one." in examples(result, 'poor_coverage')
    assert result['anchors']['suggestion']['matched_by_class']['cat'] > 0.5


def test_several_sets_are_given_by_position_or_by_flag(tmp_path, capsys):
    cats = write_coco(tmp_path / 'a', {'train': {'a': TRAIN['a'][:1]}, 'val': VAL})
    dogs = write_csv(tmp_path / 'b', {'train': {'b': TRAIN['b'] * 2}, 'val': {'f': VAL['e']}})
    result = check(capsys, cats, '--data', dogs, '--rename', 'dog=hound')[1]
    assert [one['training_boxes'] for one in result['sets']] == [{'cat': 1}, {'hound': 2}]
    assert main(['check', str(cats), str(dogs)]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ['cat', '1', 'unlabelled'] in lines
    assert ['dog', 'unlabelled', '2'] in lines
