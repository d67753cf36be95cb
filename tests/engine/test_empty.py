"""`train --empty`."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from helpers.empty import write_empty
from helpers.engine import BY_STEP, STEPS, Mishap, assert_same_state, mishap, read, run_ranks

from retina_plugin.engine.parts import hooks_of
from retina_plugin.runtime.boxes import Boxes
from retina_plugin.toolkit.empty.hard_places import HardPlaces
from retina_plugin.toolkit.empty.hook import EmptyImagesHook


@pytest.fixture(scope='module')
def empty(tmp_path_factory):
    return '--empty', write_empty(tmp_path_factory.mktemp('empty'), 10)


@pytest.fixture(scope='module')
def trained(project, empty, tmp_path_factory):
    work = tmp_path_factory.mktemp('with_empty')
    assert project.train(work, *empty) == 0
    return work, list(Mishap.seen), hook()


def hook():
    return hooks_of(Mishap.runner, EmptyImagesHook)[0]


def names(split):
    return {path.rpartition('/')[2] for path in split.images.path}


def test_each_step_has_its_labelled_images_and_rate_and_one_empty_image(trained, unbroken):
    _, steps, used = trained
    assert [(step, rate, batch[:-1]) for step, rate, batch in steps] == unbroken[1]
    assert {batch[-1] for _, _, batch in steps} <= names(used.trained)
    assert (len(used.trained), len(used.held)) == (8, 2)
    assert (used.places.looked >= 0).sum() == 4  # A quarter of 8 samples, before epochs 2 and 3.


def test_the_ap_is_that_of_the_labelled_images_alone(project, trained, tmp_path):
    assert project.test(tmp_path, trained[0] / 'model.pth', '--split', 'val') == 0
    ours, alone = (json.loads((at / 'metrics.json').read_text()) for at in (trained[0], tmp_path))
    assert ours['coco/bbox_mAP'] == alone['coco/bbox_mAP'] > 0
    assert ours['coco/false_alarms_per_image'] >= 0
    stored = read(trained[0] / 'model.pth')['thresholds']
    assert stored and stored == {name: ours[f'coco/threshold/{name}'] for name in stored}


@pytest.mark.parametrize('step', [6, 2 * STEPS])
def test_a_stopped_run_carries_on_exactly(project, empty, trained, tmp_path, step):
    assert project.train(tmp_path, *empty, *mishap('SIGTERM', step)) == 143
    workers = [f'train_dataloader.num_workers={int(step == 6)}']
    assert project.train(tmp_path, '--resume', *workers) == 0
    assert Mishap.seen == trained[1][step:]
    assert_same_state(tmp_path / 'epoch_3.pth', trained[0] / 'epoch_3.pth')
    assert (tmp_path / 'metrics.json').read_text() == (trained[0] / 'metrics.json').read_text()


def test_so_does_one_that_counts_steps_and_reads_ahead(project, empty, tmp_path):
    assert project.train(tmp_path / 'a', *empty, *BY_STEP, 'train_dataloader.num_workers=1') == 0
    assert (hook().places.looked == 1).any()
    assert project.train(tmp_path / 'b', *empty, *BY_STEP, *mishap('SIGTERM', 5)) == 143
    assert project.train(tmp_path / 'b', *empty, *BY_STEP, '--resume') == 0
    assert_same_state(tmp_path / 'a/iter_7.pth', tmp_path / 'b/iter_7.pth')


def test_two_processes_share_the_survey_and_the_held_out_images(project, empty, tmp_path):
    argv = project.argv('train', tmp_path, *empty, '--epochs', 2, '--launcher', 'pytorch')
    statuses, outputs = run_ranks(argv, tmp_path)
    assert statuses == [0, 0], outputs
    assert 'coco/false_alarms_per_image' in read(tmp_path / 'model.pth')['metrics']
    state = read(tmp_path / 'epoch_2.pth')['message_hub']['runtime_info']['hard_places']
    assert (state['looked'] == 1).sum() == 2


def test_large_empty_images_are_cut_into_tiles(project, tmp_path):
    folder = write_empty(tmp_path / 'large', 5, size=(160, 64))
    assert project.train(tmp_path, '--empty', folder, '--tile', 64, '--epochs', 2) == 0
    places = hook().places
    assert len(places.looked) == 4 * 3
    assert 0 < places.boxes.max() <= 64
    assert 'coco/false_alarms_per_image' in read(tmp_path / 'model.pth')['metrics']


def test_labelled_images_are_named_and_not_trained_on_as_background(project, tmp_path):
    folder = write_empty(tmp_path / 'mixed', 2)
    for name in ('train/train0', 'test/test2', 'val/val1'):  # The last has no box.
        shutil.copy(project.data / f'{name}.png', folder / f'copy_{name[-4:]}.png')
    assert project.train(tmp_path / 'work', '--empty', folder, '--epochs', 1) == 0
    assert names(hook().trained) == {'empty0.png', 'empty1.png'}
    (log,) = (tmp_path / 'work').glob('*/*.log')
    assert f'copy_ain0.png is {project.data}/train/train0.png' in log.read_text()
    assert f'copy_est2.png is {project.data}/test/test2.png' in log.read_text()


def found(*scores):
    boxes = np.array([[index, 0, 50, 50] for index in range(len(scores))], float).reshape(-1, 4)
    return Boxes(boxes, np.array(scores), np.zeros(len(scores), int))


def test_places_are_drawn_by_the_square_of_their_score():
    places = HardPlaces(20, '')
    places.note({3: found(0.4, 0.8), 4: found()})
    drawn = Counter(places.draw(10_000, np.random.default_rng(0)))
    # 0.64, 0.16, and 20 x 0.01 for anywhere.
    assert drawn[3, (1, 0, 50, 50)] == pytest.approx(6400, rel=0.03)
    assert drawn[3, (0, 0, 50, 50)] == pytest.approx(1600, rel=0.06)
    assert {view for view, place in drawn if place is None} == set(range(20))


def test_surveys_come_back_to_the_hardest_and_reach_every_view():
    places, rng, seen = HardPlaces(9, ''), np.random.default_rng(0), set()
    places.round = 0
    places.note({5: found(0.9)})
    for places.round in range(1, 5):
        due = places.due(3, rng)
        assert 5 in due
        places.note({view: found(0.9) if view == 5 else found() for view in due})
        seen.update(due)
    assert seen == set(range(9))
