"""Corrected labels replace an image's own, and move no image between the splits."""

import pytest
from helpers.datasets import (
    PIPELINE,
    SPLITS,
    TRAIN,
    VAL,
    WRITERS,
    csv_text,
    scene_of,
    scenes_of,
    write,
)
from helpers.scenes import export, scene

from retina_plugin.data.labels.loading import load_data
from retina_plugin.data.samples.dataset import RetinaDataset
from retina_plugin.errors import UserError

DOG, FOX = ('dog', 8, 12, 40, 60), ('fox', 20, 20, 60, 80)


@pytest.mark.parametrize('format', WRITERS)
def test_any_format_empties_replaces_and_adds(tmp_path, format):
    base = WRITERS['coco'](tmp_path / 'base')
    fixes = WRITERS[format](
        tmp_path / 'fixes', {'train': dict(a=[], d=[DOG]), 'val': dict(z=[DOG])}
    )
    assert scenes_of(load_data(base, corrections=fixes)) == {
        'train': TRAIN | dict(a=[], z=[DOG]),
        'val': VAL | dict(d=[DOG]),
    }
    only_empty = WRITERS[format](tmp_path / 'empty', {'train': dict(a=[])})
    assert scene_of(load_data(base, corrections=only_empty), 'train') == TRAIN | dict(a=[])
    assert scenes_of(load_data(base)) == SPLITS


def test_copies_are_matched_the_last_wins_and_validation_keeps_its_images(tmp_path):
    base = export(tmp_path / 'base', range(10))
    train, val = (scene_of(load_data(base), name) for name in ('train', 'val'))
    held, kept = (int(next(iter(each))[2:]) for each in (val, train))
    labels = {held: [FOX], kept: [FOX], 20: [FOX], 21: [DOG]}
    first = export(tmp_path / 'first', labels, 'b', 0.5, '.jpg', labels=labels)
    second = export(tmp_path / 'second', [kept, 21], 'c', labels={kept: [], 21: [FOX]})
    data = load_data(base, corrections=[first, second], rename='fox=wolf')
    half = [('wolf', 10, 10, 30, 40)]
    assert scene_of(data, 'val') == val | {f'a_{held}': [('wolf', *FOX[1:])]}
    assert scene_of(data, 'train') == train | {f'a_{kept}': [], 'b_20': half, 'b_21': half}


def test_a_correction_of_one_frame_leaves_its_neighbours_alone(tmp_path):
    def video(folder, shifts, suffix, boxes=None):
        folder.mkdir()
        for shift in shifts:
            scene(0, shift)[0].save(folder / f'{folder.name}{shift}{suffix}')
        rows = {f'{folder.name}{shift}': boxes or scene(0, shift)[1] for shift in shifts}
        return write(folder / 'boxes.csv', csv_text(rows).replace('.jpg', suffix))

    base = video(tmp_path / 'a', range(6), '.png')
    data = load_data(base, corrections=video(tmp_path / 'b', [3, 6], '.jpg', [DOG]))
    assert scene_of(data, 'all') == scene_of(load_data(base), 'all') | dict(a3=[DOG], b6=[DOG])


def test_a_corrected_image_is_labelled_for_every_class(tmp_path):
    sets = [export(tmp_path / 'cats', range(0, 15, 3)), export(tmp_path / 'dogs', range(1, 15, 3))]
    fixes = export(tmp_path / 'fixes', [0], labels={0: []})
    dataset = RetinaDataset(sets, 'all', corrections=fixes, pipeline=PIPELINE)
    assert dataset.unlabelled[:2] == [(), (1,)]


def test_corrections_whose_images_are_elsewhere_are_refused_until_those_are_named(tmp_path):
    base = export(tmp_path / 'far/base', range(5))
    fixes = write(tmp_path / 'other/fixes/boxes.csv', 'a_0.png,8,12,40,60,dog\n')
    with pytest.raises(UserError, match='fixes.*missing.*--images'):
        load_data(base, corrections=fixes)
    assert scene_of(load_data(base, corrections=fixes, images=base), 'all')['a_0'] == [DOG]
