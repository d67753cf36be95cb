"""A model knows copies of its pictures from its record alone, and takes no other frame for one."""

import base64

import numpy as np
import pytest
from helpers.frames import frames, photos, relabelled, saved, saved_crops, shot
from PIL import Image

from retina_plugin.data.labels.records import followed_by
from retina_plugin.data.labels.seen import NEW, Seen
from retina_plugin.errors import UserError

PARKED = [(20, 20, 60, 60), (200, 30, 240, 70)]
CROWD = [(x, y, x + 6, y + 6) for x in range(4, 310, 14) for y in range(4, 110, 14)]
WAYS = [dict(quality=92), dict(quality=50), dict(suffix='.png'), dict(scale=0.6), dict(scale=1.5)]


def trained_on(split, share=1):
    return Seen.of_text(Seen.of([(split, np.full(len(split), share))]).as_text())


def of_format_3(split):
    rows = np.zeros(len(split), [('sketch', '<f2', 24), ('trained', '<f4'), ('original', '?')])
    rows['sketch'] = split.fingerprints['sketch']
    rows['trained'] = 1
    rows['original'] = True
    return Seen.of_text(base64.b64encode(rows.tobytes()).decode())


@pytest.mark.parametrize('still', [[], PARKED, CROWD], ids=['alone', 'parked', 'crowd'])
@pytest.mark.parametrize('count', [1, 12])
def test_frames_are_known_again_and_others_are_new(tmp_path, count, still):
    seen = trained_on(saved(tmp_path / 'train', frames(range(count), still=still)))
    for index, way in enumerate(WAYS):
        again = saved(tmp_path / f'{index}', frames(range(count + 3), still=still), **way)
        assert seen.trained(again).tolist() == [1] * count + [NEW] * 3, way


@pytest.mark.parametrize('side', [3, 8, 40])
def test_one_new_frame_beside_one_trained_frame_is_new(tmp_path, side):
    """Even if the only change is that an object came, went or moved by a few pixels."""
    box = (100, 120, 100 + side, 120 + side)
    states = [[], [box], [tuple(np.add(box, (3, 0, 3, 0)))], PARKED, [*PARKED, box]]
    splits = [saved(tmp_path / f'{at}', [shot(0, boxes)]) for at, boxes in enumerate(states)]
    found = [[trained_on(old).trained(new)[0] == 1 for new in splits] for old in splits]
    np.testing.assert_array_equal(found, np.eye(len(states)))


@pytest.mark.parametrize('still', [[], PARKED], ids=['empty', 'parked'])
def test_frames_in_which_nothing_moves_are_new(tmp_path, still):
    seen = trained_on(saved(tmp_path / 'train', frames(range(6), 0, still, noise=3)))
    later = saved(tmp_path / 'later', frames(range(4, 10), 0, still, noise=3))
    assert seen.trained(later).tolist() == [1, 1] + [NEW] * 4


def test_a_box_that_every_image_has_makes_no_copy(tmp_path):
    seen = trained_on(saved_crops(tmp_path / 'train', range(6)))
    assert (seen.trained(saved_crops(tmp_path / 'new', range(6, 12))) == NEW).all()


def test_resized_frames_are_new_if_an_unlabelled_object_moves_beside_a_still_one(tmp_path):
    shots = relabelled(frames([0, 3, 6, 12, 15, 18], 30, PARKED), lambda _: PARKED)
    seen = trained_on(saved(tmp_path / 'train', shots[:3]))
    assert seen.trained(saved(tmp_path / 'half', shots, 0.5)).tolist() == [1] * 3 + [NEW] * 3


def test_a_cameras_frames_are_new_if_only_one_was_trained_on(tmp_path):
    shots = frames(range(6), 0, PARKED, noise=6)
    seen = trained_on(saved(tmp_path / 'train', shots[:1]))
    assert seen.trained(saved(tmp_path / 'all', shots)).tolist() == [1] + [NEW] * 5


def test_a_later_frame_is_new_though_its_object_is_where_another_was(tmp_path):
    seen = trained_on(saved(tmp_path / 'train', frames(range(6), noise=3)))
    later = [shot(0, boxes, noise=3, seed=99) for _, boxes in frames(range(6))]
    assert (seen.trained(saved(tmp_path / 'later', later)) == NEW).all()


def test_frames_that_are_saved_again_just_as_they_were_are_known(tmp_path):
    shots = frames(range(12), side=4)
    split = saved(tmp_path / 'train', shots)
    opened = [(Image.open(path), boxes) for path, (_, boxes) in zip(split.images.path, shots)]
    assert (trained_on(split).trained(saved(tmp_path / 'again', opened)) == 1).all()


def test_any_number_of_copies_is_found(tmp_path):
    seen = trained_on(saved(tmp_path / 'train', photos(range(5))))
    copies = saved(tmp_path / 'new', photos([9]))
    for index, way in enumerate(WAYS):
        copies = followed_by(copies, saved(tmp_path / f'{index}', photos(range(5)), **way))
    assert seen.trained(copies).tolist() == [NEW] + [1] * 25


@pytest.mark.parametrize('way', WAYS)
@pytest.mark.parametrize(
    'change',
    [lambda boxes: [], lambda boxes: boxes[:1], lambda boxes: [*boxes, (90, 170, 150, 220)]],
    ids=['emptied', 'fewer', 'more'],
)
def test_a_relabelled_copy_is_found(tmp_path, change, way):
    seen = trained_on(saved(tmp_path / 'train', photos(range(5))))
    copies = saved(tmp_path / 'again', relabelled(photos(range(6)), change), **way)
    assert seen.trained(copies).tolist() == [1] * 5 + [NEW]


@pytest.mark.parametrize('way', WAYS)
def test_a_photo_with_no_boxes_is_found(tmp_path, way):
    empty = [shot(ground, []) for ground in range(5)]
    seen = trained_on(saved(tmp_path / 'train', empty[:4]))
    assert seen.trained(saved(tmp_path / 'again', empty, **way)).tolist() == [1] * 4 + [NEW]


def test_a_record_of_format_3_knows_copies_and_gives_way_to_a_newer_one(tmp_path):
    split = saved(tmp_path / 'train', photos(range(4)) + frames(range(8)))
    old = of_format_3(split)
    assert (old.trained(split) == 1).all()
    copies = followed_by(
        saved(tmp_path / 'a', photos(range(5)), 0.8), saved(tmp_path / 'b', photos(range(5)), 0.6)
    )
    assert old.trained(copies).tolist() == [1, 1, 1, 1, NEW] * 2
    assert (old.trained(saved(tmp_path / 'later', frames(range(8, 16)))) == NEW).all()
    both = old.joined(trained_on(split, share=0))
    assert len(both) == len(split) and (both.trained(split) == 1).all()


def test_a_picture_that_a_teacher_trained_on_in_another_size_is_trained_on(tmp_path):
    held = saved(tmp_path / 'held', photos(range(3)))
    teacher = trained_on(saved(tmp_path / 'taught', photos([1]), 0.7))
    assert trained_on(held, share=0).joined(teacher).trained(held).tolist() == [0, 1, 0]


@pytest.mark.parametrize('cut', [4, 12, 120])
def test_a_damaged_record_is_refused(tmp_path, cut):
    text = trained_on(saved(tmp_path, photos(range(2)))).as_text()
    with pytest.raises(UserError, match='damaged'):
        Seen.of_text(text[:-cut])
