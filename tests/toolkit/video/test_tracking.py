"""Tracking on drawn video. A stand-in for the network finds squares by their colour."""

import functools
import gc
import itertools
import sys

import cv2
import numpy as np
import pytest
from helpers.deploy import read_predictions, save_lively_model, save_picture, table
from PIL import Image

from retina_plugin import Detector, save_predictions
from retina_plugin.commands.cli import main
from retina_plugin.errors import UserError
from retina_plugin.runtime.boxes import Boxes
from retina_plugin.runtime.view import View
from retina_plugin.toolkit.predict.journal import Journal
from retina_plugin.toolkit.predict.torch_network import TorchNetwork
from retina_plugin.toolkit.video.files import video_writer
from retina_plugin.toolkit.video.frames import Frame
from retina_plugin.toolkit.video.tracking import table as tracks_table
from retina_plugin.toolkit.video.tracking.camera import Scene

pytest.importorskip('trackers')
WIDTH, HEIGHT, SIDE = 320, 200, 20
CLASSES = ['cat', 'dog', '=1+1']
# A colour's label and score. Trackers take a dog's for noise, and a faint cat is unsure.
CAT, DOG, SUM, FAINT_CAT = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)
SEEN_AS = {CAT: (0, 0.9), DOG: (1, 0.09), SUM: (2, 0.7), FAINT_CAT: (0, 0.4)}
NOISE = np.random.default_rng(0).integers(40, 200, (100, 250), dtype=np.uint8)
GROUND = np.dstack([cv2.resize(NOISE, None, None, 4, 4)] * 3)


def find_squares(pixels):
    rows = []
    for colour, (label, score) in SEEN_AS.items():
        mask = cv2.inRange(pixels, np.subtract(colour, 70.0), np.add(colour, 70.0))
        for x, y, width, height, area in cv2.connectedComponentsWithStats(mask)[2][1:]:
            rows += [(x, y, x + width, y + height, score, label)] * int(area >= SIDE**2 / 3)
    found = np.float32(rows).reshape(-1, 6)
    return Boxes(found[:, :4], found[:, 4], np.int64(found[:, 5])).best_first()


@pytest.fixture(scope='module')
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp('model') / 'model.pth'
    return save_lively_model(path, classes=CLASSES, thresholds={'cat': 0.6, 'dog': 0.08})


@pytest.fixture
def model(weights, monkeypatch):
    unresized = functools.partialmethod(
        lambda view, image, _, init: init(view, image, None), init=View.__init__
    )
    monkeypatch.setattr(View, '__init__', unresized)
    monkeypatch.setattr(TorchNetwork, '__call__', lambda _, views, __: [*map(find_squares, views)])
    return weights


def frame(*squares, camera=(0, 0), plain=False):
    """Squares of (x, y, colour) on the ground, seen from the corner `camera`."""
    world = np.full_like(GROUND, 90) if plain else GROUND.copy()
    for x, y, colour in squares:
        world[y : y + SIDE, x : x + SIDE] = colour
    return world[camera[1] :, camera[0] :][:HEIGHT, :WIDTH].copy()


def save_frames(path, frames):
    if path.suffix == '.mp4':
        with video_writer(path, (WIDTH, HEIGHT)) as write:
            for number, pixels in enumerate(frames):
                write(Image.fromarray(pixels), Frame(number, number / 25, 1 / 25))
    else:
        first, *rest = map(Image.fromarray, frames)
        first.save(path, save_all=True, append_images=rest, duration=40)
    return str(path)


def ids_of(model, frames, **keywords):
    """Each frame's ids, from the top of the picture down."""
    results = Detector(model).stream(frames, track=True, **keywords)
    return [each.track_ids[np.argsort(each.boxes[:, 1])].tolist() for each in results]


def story(at):
    """A cat throughout, a dog that hides for 10 frames, and a third that comes in frame 10."""
    squares = [(10 + 6 * at, 20, CAT)]
    squares += [(280 - 5 * at, 80, DOG)] * (at <= 35 and not 12 <= at < 22)
    squares += [(20 + 4 * at, 150, CAT if at % 20 == 10 else SUM)] * (at >= 10)
    return frame(*squares)


@pytest.mark.parametrize('step', [1, 5])
def test_each_object_of_a_video_is_counted_once(tmp_path, model, step, capsys):
    video, out = save_frames(tmp_path / '=a.mp4', map(story, range(41))), tmp_path / 'out'
    words = [
        'predict',
        model,
        video,
        '--out',
        str(out),
        '--counts',
        '--csv',
        f'--frame-step={step}',
    ]
    assert main([*words, '--track']) == 0
    header, *rows = table(out / 'tracks.csv')
    assert ','.join(header) == (
        'file_name,track_id,class,first_frame,last_frame,first_time,last_time,score'
    )
    assert rows == [
        ["'=a.mp4", '1', 'cat', '0', '40', '0.0', '1.6', '0.9'],
        ["'=a.mp4", '2', 'dog', '0', '35', '0.0', '1.4', '0.09'],
        ["'=a.mp4", '3', "'=1+1", '10', '40', '0.4', '1.6', '0.7'],
    ]
    said = ' '.join(capsys.readouterr().out.split())
    assert 'Distinct objects: 3. 1 cat 1 dog 1 =1+1' in said
    boxes, counts = read_predictions(out), table(out / 'counts.csv')
    ids = [row.pop('track_id') for row in boxes]
    assert ids == [1 + int(row['bbox'][1] // 70) for row in boxes]
    assert [row[-1] for row in table(out / 'predictions.csv')] == ['track_id', *map(str, ids)]
    assert main([*words, '--no-pictures']) == 0
    assert (read_predictions(out), table(out / 'counts.csv')) == (boxes, counts)
    assert not (out / 'tracks.csv').exists()


def test_files_are_tracked_apart_and_a_still_image_is_not_tracked(tmp_path, model, capsys):
    for name in ('a.mp4', 'b.png', 'd.tif'):
        save_frames(tmp_path / name, [frame((10 + 9 * at, 20, CAT)) for at in range(3)])
    Image.fromarray(frame((28, 20, CAT))).save(tmp_path / 'c.png')
    summary = save_predictions(model, tmp_path, out := tmp_path / 'out', track=True)
    assert (
        summary.objects == {'cat': 3} and 'still images, such as c.png' in capsys.readouterr().err
    )
    assert [row[:7] for row in table(out / 'tracks.csv')[1:]] == [
        ['a.mp4', '1', 'cat', '0', '2', '0.0', '0.08'],
        ['b.png', '1', 'cat', '0', '2', '0.0', '0.08'],
        ['d.tif', '1', 'cat', '0', '2', '', ''],
    ]
    assert [row.get('track_id') for row in read_predictions(out)] == [1] * 6 + [None] + [1] * 3


def test_a_camera_that_jerks_further_than_objects_are_apart(model, monkeypatch):
    squares = [(130 + 50 * place, 90 + place, CAT) for place in range(4)]
    corners = [(0, 0), (50, 10), (100, 0), (45, 40), (0, 20), (55, 0), (110, 30)]
    frames = [frame(*squares, camera=corner) for corner in corners]
    assert ids_of(model, frames) == [[1, 2, 3, 4]] * len(frames)
    monkeypatch.setattr(Scene, 'motion_to', lambda *_: None)
    assert ids_of(model, frames) != [[1, 2, 3, 4]] * len(frames)


def test_on_a_plain_ground_the_objects_are_not_taken_for_the_camera(model):
    def squares(at):
        shoal = [(10 + 8 * at + 30 * place, 10 + 25 * place, CAT) for place in range(4)]
        return shoal + [(60, 160, DOG)] * (not 3 <= at < 18)

    ids = ids_of(model, (frame(*squares(at), plain=True) for at in range(20)))
    assert ids[0] == ids[-1] == [1, 2, 3, 4, 5]


def test_an_object_shrinks_behind_a_post_and_comes_out_as_itself(model):
    frames = [frame((60 + 3 * at, 50, CAT)) for at in range(45)]
    for pixels in frames:
        pixels[:, 120:150] = 30
    ids = ids_of(model, frames)
    assert ids.count([]) >= 7 and ids[-1] == [1] and set(sum(ids, [])) == {1}


@pytest.mark.parametrize(('between', 'last'), [([], 2), ([(50, 50, FAINT_CAT)], 1)])
def test_an_object_is_new_after_a_long_absence_but_not_after_low_scores(model, between, last):
    frames = [frame((50, 50, CAT))] * 2 + [frame(*between)] * 20 + [frame((50, 50, CAT))] * 2
    assert ids_of(model, frames, fps=10) == [[1]] * 2 + [[]] * 20 + [[last]] * 2


def pan_with(model, monkeypatch, second_box):
    """The ids in a pan over 7 cats, where `second_box` adds a row beside the third from frame 3."""
    squares = [(60 + 38 * place, 20 + 22 * place, CAT) for place in range(7)]
    frames = [frame(*squares, camera=(6 * at, 0)) for at in range(10)]
    numbers = itertools.count()

    def network(_, views, __):
        results = []
        for pixels in views:
            found = find_squares(pixels)
            if next(numbers) >= 3:
                x, y = found.boxes[found.boxes[:, 1] == 64][0, :2]
                *box, score, label = second_box
                boxes = np.r_[found.boxes, np.float32([np.add(box, [x, y, x, y])])]
                scores = np.r_[found.scores, np.float32([score])]
                found = Boxes(boxes, scores, np.r_[found.labels, label]).best_first()
            results.append(found)
        return results

    monkeypatch.setattr(TorchNetwork, '__call__', network)
    return list(Detector(model).stream(frames, track=True))


@pytest.mark.parametrize(
    ('second_box', 'objects'),
    [
        ((0, 0, 20, 8, 0.62, 0), 7),  # On a part of the object.
        ((-8, -8, 28, 28, 0.62, 0), 7),  # Around it.
        ((8, 0, 28, 20, 0.62, 0), 7),
        ((5, 0, 25, 20, 0.35, 2), 7),  # Of another class.
        ((8, 0, 28, 20, 0.88, 0), 8),  # A neighbour of which the model is as sure.
        ((16, 0, 36, 20, 0.62, 0), 8),  # A faint one that it only touches.
        ((5, 5, 12, 12, 0.35, 2), 8),  # Something small in front of it.
    ],
)
def test_a_weak_second_box_on_an_object_is_no_new_object(model, monkeypatch, second_box, objects):
    results = pan_with(model, monkeypatch, second_box)
    assert len(results[-1]) == 8
    assert {key for found in results for key in found.track_ids} - {-1} == {*range(1, objects + 1)}
    assert [sorted(found.track_ids[:7].tolist()) for found in results] == [[*range(1, 8)]] * 10


def test_one_sighting_counts_at_either_end_or_among_sparse_frames(tmp_path, model):
    frames = [frame((10, 10, CAT)), frame(), frame((150, 90, CAT)), frame(), frame((290, 170, CAT))]
    assert ids_of(model, frames) == [[1], [], [-1], [], [2]]
    assert ids_of(model, frames, fps=2) == [[1], [], [2], [], [3]]
    assert ids_of(model, frames[:1]) == [[1]] and ids_of(model, []) == []
    video = save_frames(tmp_path / 'a.png', frames)
    summary = save_predictions(model, video, tmp_path / 'out', track=True, no_pictures=True)
    assert summary.objects == {'cat': 2} and 'not counted: 1.' in repr(summary)
    assert [row['track_id'] for row in read_predictions(tmp_path / 'out')] == [1, None, 2]


@pytest.mark.parametrize('hide_labels', [False, True])
def test_ids_are_drawn_and_follow_their_boxes(tmp_path, model, hide_labels, monkeypatch):
    written, pixels = [], frame((10, 30, CAT), (200, 90, DOG))
    monkeypatch.setattr(
        'retina_plugin.toolkit.predict.painter._tag', lambda *tag: written.append(tag[2])
    )
    (found,) = Detector(model).stream([pixels], track=True)
    found.plot(pixels, hide_labels=hide_labels)
    expected = ['1', '2'] if hide_labels else ['1: cat 0.90', '2: dog 0.09']
    assert written[:2] == expected
    written.clear()
    video = save_frames(tmp_path / 'a.mp4', [pixels])
    save_predictions(model, video, tmp_path / 'out', track=True, hide_labels=hide_labels)
    assert written == expected
    assert [row['track_id'] for row in found.select(found.labels == 1).to_records()] == [2]


def test_what_is_held_does_not_grow_with_the_video(tmp_path, model, monkeypatch):
    monkeypatch.setattr('os.cpu_count', lambda: 1)
    held = {}

    def count_held(*kinds):
        gc.collect()
        held[kinds] = sum(type(thing).__name__ in kinds for thing in gc.get_objects())

    def add(journal, prediction, real=Journal.add):
        if prediction.frame.number == 50:
            count_held('Scene', 'BoTSORTTracklet', 'Prediction')
        real(journal, prediction)

    def cells(tracked, real=tracks_table._Object.cells):
        if tracked.first['track_id'] == 50:
            count_held('_Object', 'Prediction')
        return real(tracked)

    monkeypatch.setattr(Journal, 'add', add)
    monkeypatch.setattr(tracks_table._Object, 'cells', cells)
    frames = [frame((at % 4 * 90, at % 8 // 4 * 150, CAT), plain=True) for at in range(60)]
    pages = save_frames(tmp_path / 'a.tif', frames)
    options = dict(track=True, no_pictures=True, batch_size=1)
    assert save_predictions(model, pages, tmp_path / 'out', **options).objects == {'cat': 60}
    assert len(held) == 2 and all(0 < count < 30 for count in held.values())


def test_what_cannot_be_tracked_is_refused_before_any_work(tmp_path, model, monkeypatch):
    video, out = save_frames(tmp_path / 'a.tif', [frame()] * 2), tmp_path / 'out'
    save_picture(tmp_path / 'b.png')
    with pytest.raises(UserError, match='these are still images'):
        save_predictions(model, tmp_path / 'b.png', out, track=True)
    with pytest.raises(UserError, match='one box for each object'):
        save_predictions(model, video, out, track=True, threshold='all')
    with pytest.raises(UserError, match='fps must be'):
        Detector(model).stream([], track=True, fps=0)
    out.mkdir()
    (out / 'tracks.csv').write_text('mine')
    with pytest.raises(UserError, match='tracks.csv is in the way'):
        save_predictions(model, video, out, track=True)
    monkeypatch.setitem(sys.modules, 'trackers', None)
    with pytest.raises(UserError, match=r'retina-plugin\[track\]'):
        save_predictions(model, video, out, track=True)
    assert [(path.name, path.read_text()) for path in out.iterdir()] == [('tracks.csv', 'mine')]
