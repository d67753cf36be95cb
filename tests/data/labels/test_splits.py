"""Which images are held out, alone and for a model that has seen some of them."""

import shutil

import numpy as np
from helpers.datasets import TRAIN, csv_text, found, write, write_images
from helpers.scenes import HELD_BY_NAME, export, numbers_of

from retina_plugin.data.labels.loading import load_data
from retina_plugin.data.labels.seen import Seen
from retina_plugin.data.labels.sides import splits_for


def held(splits):
    return numbers_of(splits['val'].images.path)


def after(seen, splits):
    parts = [
        (splits[name], np.full(len(splits[name]), name == 'train')) for name in ('train', 'val')
    ]
    return Seen.of_text(seen.joined(Seen.of(parts)).as_text())


def test_the_fifth_survives_another_export_and_has_each_class(tmp_path):
    first = held(load_data(export(tmp_path / 'a', range(30))).splits)
    again = export(tmp_path / 'b', range(29, -1, -1), 'other', 0.75, '.jpg')
    assert held(load_data(again).splits) == first
    assert np.bincount(np.remainder(first, 3)).tolist() == [2, 2, 2]


def test_as_data_grows_each_picture_keeps_its_side(tmp_path):
    seen, before, count = Seen(), [], 0
    for step, (scale, suffix) in enumerate(
        [(1, '.png'), (0.75, '.jpg'), (1.5, '.jpg'), (1, '.png')]
    ):
        data = load_data(export(tmp_path / str(step), range(count + 10), f'r{step}', scale, suffix))
        splits = splits_for(data, seen, True, False)
        assert [number for number in held(splits) if number < count] == before
        count += 10
        assert (len(splits['train']), len(splits['val'])) == (0.8 * count, 0.2 * count)
        seen, before = after(seen, splits), held(splits)
        assert held(splits_for(data, seen, False, False)) == before


def test_a_split_that_the_user_gave_stands(tmp_path):
    def dealt(name, val):
        export(tmp_path / name, sorted(set(range(10)) - set(val)), name, file='train.csv')
        return load_data(export(tmp_path / name, val, name, file='val.csv'))

    seen = after(Seen(), dealt('a', [0, 1, 2]).splits)
    splits = splits_for(dealt('b', [2, 5, 11]), seen, True, False)
    assert held(splits) == [2, 5, 11]
    assert seen.trained(splits['val']).tolist() == [0, 1, -1]  # So 5 is not scored.
    assert numbers_of(splits['train'].images.path) == [0, 1, 3, 4, 6, 7, 8, 9]


def test_with_no_validation_nothing_is_held_out(tmp_path):
    sets = (
        export(tmp_path / 'a', range(10)),
        export(tmp_path / 'b', range(10, 20), file='train.csv'),
    )
    for data, count in ((sets[0], 10), (sets[1], 10), (sets, 20)):
        splits = load_data(data, hold_out=False).splits
        assert len(splits['train']) == count and 'val' not in splits


def test_a_validation_split_that_repeats_training_is_as_good_as_none(tmp_path):
    shutil.copy(export(tmp_path, range(10), file='train.csv') / 'train.csv', tmp_path / 'val.csv')
    splits = splits_for(load_data(tmp_path), Seen(), True, False)
    assert len(held(splits)) == 2
    assert sorted(held(splits) + numbers_of(splits['train'].images.path)) == [*range(10)]
    assert held(splits_for(load_data(tmp_path), after(Seen(), splits), False, False)) == held(
        splits
    )


def test_a_validation_split_of_everything_keeps_only_what_is_not_trained_on(tmp_path):
    export(export(tmp_path, range(6), file='train.csv'), range(8), file='val.csv')
    splits = splits_for(load_data(tmp_path), Seen(), True, False)
    assert (len(splits['train']), held(splits)) == (6, [6, 7])


def test_an_older_model_keeps_its_split_by_name(tmp_path):
    splits = splits_for(load_data(export(tmp_path, range(20))), Seen.of_text(None), False, False)
    assert held(splits) == HELD_BY_NAME


def test_a_second_folder_of_images_beside_the_data_is_named(tmp_path):
    write_images(tmp_path / 'cats', 'ab')
    write_images(tmp_path / 'images', 'c')
    data = load_data(write(tmp_path / 'cats/boxes.csv', csv_text(TRAIN)))
    assert f'c.jpg is in {tmp_path}/images' in found(data.findings, 'image_folder')
