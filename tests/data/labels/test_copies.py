"""Copies among files are confirmed by their pixels, and look-alikes stay on one side."""

import json
import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers.frames import SIZE, frames, photos, relabelled, saved, saved_crops, shot
from PIL import Image, ImageDraw, ImageEnhance

from retina_plugin.data.images import comparing, fingerprints, read_ahead
from retina_plugin.data.labels import records
from retina_plugin.data.labels.copies import all_copies, evident_copies, leaks
from retina_plugin.data.labels.holding_out import hold_out
from retina_plugin.data.labels.records import followed_by

PARKED = [(20, 20, 60, 60)]
WAYS = [dict(quality=92), dict(quality=50), dict(suffix='.png'), dict(scale=0.5), dict(scale=1.5)]


@pytest.fixture
def decoded(monkeypatch):
    """The path of each file, whenever it is decoded."""
    paths = []
    for module, name in ((fingerprints, '_cells'), (comparing, '_pixels')):

        def noting(file, *rest, real=getattr(module, name)):  # noqa: B008
            paths.append(file.path)
            return real(file, *rest)

        monkeypatch.setattr(module, name, noting)
    return paths


@pytest.mark.parametrize('find', [evident_copies, all_copies])
@pytest.mark.parametrize('way', WAYS)
def test_of_a_cameras_frames_only_the_same_ones_are_copies(tmp_path, find, way):
    train = saved(tmp_path / 'train', frames(range(10), still=PARKED))
    val = saved(tmp_path / 'val', frames(range(8, 13), still=PARKED), **way)
    assert find(train, val).tolist() == [[8, 0], [9, 1]]


@pytest.mark.parametrize('find', [evident_copies, all_copies])
@pytest.mark.parametrize('still', [[], PARKED], ids=['empty', 'parked'])
@pytest.mark.parametrize('way', [{}, dict(quality=80), dict(scale=0.5)])
def test_frames_in_which_nothing_moves_are_not_copies(tmp_path, find, still, way):
    train = saved(tmp_path / 'train', frames(range(10), 0, still, noise=3))
    val = saved(tmp_path / 'val', frames(range(10, 13), 0, still, noise=3), **way)
    assert not len(find(train, val))


@pytest.mark.parametrize('way', WAYS)
@pytest.mark.parametrize('side', [6, 12])
def test_a_corrected_frame_is_matched_whatever_its_boxes(tmp_path, way, side):
    data = saved(tmp_path / 'data', frames(range(8), side))
    fixes = saved(tmp_path / 'fixes', relabelled(frames(range(6, 11), side), lambda _: []), **way)
    assert all_copies(fixes, data, relabelled=True).tolist() == [[0, 6], [1, 7]]


def test_a_correction_that_could_be_of_any_frame_is_of_none(tmp_path):
    data = saved(tmp_path / 'data', frames(range(8), side=3))
    fixes = saved(tmp_path / 'fixes', frames(range(8, 11), side=3), 0.4)
    assert not len(all_copies(fixes, data, relabelled=True))


@pytest.mark.parametrize('find', [evident_copies, all_copies])
def test_any_number_of_copies_is_found(tmp_path, find):
    train = saved(tmp_path / 'train', photos([5]))
    for index, way in enumerate(WAYS * 2):
        train = followed_by(train, saved(tmp_path / f'{index}', photos([0]), **way))
    val = saved(tmp_path / 'val', photos(range(3)), quality=80)
    assert find(train, val).tolist() == [[row, 0] for row in range(1, 11)]


@pytest.mark.parametrize('find', [evident_copies, all_copies])
def test_a_box_that_every_image_has_makes_no_copy(tmp_path, find):
    train = saved_crops(tmp_path / 'train', range(6))
    assert not len(find(train, saved_crops(tmp_path / 'val', range(6, 12))))


@pytest.mark.parametrize('relabelling', [False, True])
def test_a_still_objects_box_makes_no_copy_of_a_resized_frame(tmp_path, relabelling):
    shots = relabelled(frames([0, 9], 14, PARKED), lambda _: PARKED)
    smaller = saved(tmp_path / 'smaller', shots, 0.5)
    assert all_copies(smaller, saved(tmp_path, shots[:1]), relabelling).tolist() == [[0, 0]]


def test_a_photo_is_found_though_a_harsh_resize_lost_its_finest_lines(tmp_path):
    photo, _ = shot(0, PARKED)
    for y in range(5, 240, 41):
        ImageDraw.Draw(photo).line((150, y, 170, y), 'white')
    smaller = photo.resize((128, 96), Image.NEAREST)
    train = saved(tmp_path / 'train', [(photo, PARKED)])
    val = saved(tmp_path / 'val', [(smaller, [(8, 8, 24, 24)])])
    assert evident_copies(train, val).tolist() == [[0, 0]]


def test_before_training_only_the_pairs_in_doubt_are_decoded(tmp_path, decoded):
    train = saved(tmp_path / 'train', photos(range(20)))
    val = saved(tmp_path / 'val', photos(range(19, 24)), 0.7)
    assert evident_copies(train, val).tolist() == [[19, 0]]
    assert set(decoded) == {train.images.path[19], val.images.path[0]}


def test_a_cameras_frames_are_each_decoded_about_once(tmp_path, decoded):
    train = saved(tmp_path / 'train', frames(range(60), 0, PARKED, noise=2))
    val = saved(tmp_path / 'val', frames(range(60, 75), 0, PARKED, noise=2))
    assert not len(leaks(train, val))
    assert len(decoded) < 1.2 * 75


def test_roboflows_name_only_nominates(tmp_path):
    def textured(seed):
        values = np.random.default_rng(seed).integers(0, 256, (30, 40, 3), np.uint8)
        return Image.fromarray(cv2.resize(values, SIZE, interpolation=cv2.INTER_NEAREST))

    photo = textured(0)
    others = [
        photo.transpose(Image.FLIP_LEFT_RIGHT),
        ImageEnhance.Brightness(photo).enhance(0.8),
        photo.crop((30, 20, 300, 220)).resize(SIZE),
        photo.rotate(12, Image.BILINEAR).transpose(Image.FLIP_LEFT_RIGHT),
        textured(1),
    ]
    names = [f'IMG_0_jpg.rf.{index}' for index in range(len(others))]
    train = saved(tmp_path / 'train', [(image, []) for image in others], names=names)
    val = saved(tmp_path / 'val', [(photo, [])], names=['IMG_0_jpg.rf.a'])
    assert evident_copies(train, val)[:, 0].tolist() == [0, 1, 2, 3]
    cards = [saved(tmp_path / f'{at}', frames([at]), names=[f'IMG_0.rf.{at}']) for at in (0, 1)]
    assert not len(leaks(*cards))


def test_look_alikes_are_held_out_together(tmp_path):
    bursts = [shot(ground, [(x, 9, x + 8, 17)]) for ground in range(10) for x in (9, 99, 199, 299)]
    held = hold_out(saved(tmp_path, bursts), ['any']).reshape(10, 4)
    assert sorted(held.sum(axis=1)) == [0] * 8 + [4] * 2


def test_one_cameras_frames_are_divided_and_their_copies_are_not(tmp_path):
    both = followed_by(
        saved(tmp_path / 'a', frames(range(20))), saved(tmp_path / 'b', frames(range(20)), 0.6)
    )
    first, second = hold_out(both, ['any']).reshape(2, 20)
    assert first.sum() == 4 and (first == second).all()


def test_a_large_set_is_divided_without_being_decoded(tmp_path, decoded, monkeypatch):
    monkeypatch.setattr(records, 'SMALL', 10)
    both = followed_by(
        saved(tmp_path / 'a', photos(range(20))), saved(tmp_path / 'b', photos(range(20)), 0.6)
    )
    first, second = hold_out(both, ['any']).reshape(2, 20)
    assert first.sum() == 4 and (first == second).all() and not decoded


def test_what_another_process_has_read_is_not_read_again(tmp_path, decoded, monkeypatch):
    monkeypatch.setattr(read_ahead, '_WORTH_A_PROCESS', 1)
    split = saved(tmp_path, photos(range(3)))
    ahead = read_ahead.ReadAhead(split.files())
    assert {process.wait() for process, _ in ahead._readers} == {0}
    ahead.finish()
    found = split.fingerprints
    assert not decoded
    assert found.tobytes() == b''.join(
        fingerprints.fingerprint_of(f).tobytes() for f in split.files()
    )


RANK = """
import json, sys
from retina_plugin.data.images import reading
reading._CHUNK = 2
read = []
def length(file):
    read.append(file.path)
    return len(file.path)
found = reading.read_all('', length, [reading.ImageFile(path, (0, 0)) for path in sys.argv[1:]])
print(json.dumps([found, read]), flush=True)
sys.stdin.read()
"""


def test_no_two_ranks_read_one_file(tmp_path):
    paths = [str(tmp_path / ('x' * length)) for length in range(1, 8)]
    environment = os.environ | dict(WORLD_SIZE='2', TMPDIR=str(tmp_path))
    ranks = [
        subprocess.Popen(
            [sys.executable, '-c', RANK, *paths],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment | dict(RANK=rank),
            cwd=Path(__file__).parents[3],
        )
        for rank in '01'
    ]
    first, second = (json.loads(rank.stdout.readline()) for rank in ranks)
    for rank in ranks:
        rank.communicate()
    assert first[0] == second[0] == [len(path) for path in paths]
    assert sorted(first[1] + second[1]) == paths
    assert not list(tmp_path.iterdir())
