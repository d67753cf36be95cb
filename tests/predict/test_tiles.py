import numpy as np
import pytest

from retina_plugin.predict import Detections
from retina_plugin.predict.tiles import merge_tiles, tile_windows


def detections(boxes, scores=0.9, labels=0):
    boxes = np.array(boxes, dtype=np.float32).reshape(-1, 4)
    return Detections(
        boxes, np.full(len(boxes), scores, np.float32), np.full(len(boxes), labels, np.int64)
    )


def seen_from(window, objects, rng):
    """What a faultless detector gives for a tile: every object's visible part."""
    parts = (objects - window[[0, 1, 0, 1]]).clip(0, np.tile(window[2:] - window[:2], 2))
    parts = parts[(parts[:, 2:] > parts[:, :2]).all(axis=1)]
    return detections(parts, rng.uniform(0.3, 1, len(parts)))


@pytest.mark.parametrize('width', [1, 99, 100, 101, 175, 176, 1003])
def test_windows_cover_the_image_and_overlap_enough(width):
    windows = tile_windows(width, 40, 100, 25)
    assert windows[0].tolist() == [0, 0, min(width, 100), 40] and windows[-1, 2] == width
    assert (windows[:, 2] - windows[:, 0] == min(width, 100)).all()
    assert (windows[:-1, 2] - windows[1:, 0] >= 25).all()
    assert len(windows) == 1 or 100 + (len(windows) - 2) * 75 < width  # One fewer would not do.


@pytest.mark.parametrize('seed', range(30))
def test_every_object_comes_out_once_and_whole(seed):
    rng = np.random.default_rng(seed)
    cell = rng.choice([20, 50, 130, 260])  # From smaller than the overlap to larger than a tile.
    width, height = rng.integers(270, 520, 2)
    cells = [(x, y) for x in range(width // cell) for y in range(height // cell)]
    corners = (np.array(cells) + rng.uniform(0, 0.3, (len(cells), 2))) * cell
    objects = np.c_[corners, corners + rng.uniform(0.3, 0.7, corners.shape) * cell]
    windows = tile_windows(width, height, 100, 25)
    merged = merge_tiles([seen_from(window, objects, rng) for window in windows], windows)
    assert len(merged) == len(objects)
    assert np.abs(objects[:, None] - merged.boxes).max(axis=2).min(axis=1).max() < 1e-3
    assert (np.diff(merged.scores) <= 0).all()


TWO = np.array([[0, 0, 100, 100], [60, 0, 160, 100]])


def test_a_small_object_inside_a_large_one_of_its_class_survives():
    left = detections([[30, 10, 100, 90], [70, 40, 80, 50]], [0.9, 0.8])
    right = detections([[0, 10, 70, 90], [10, 40, 20, 50]], [0.7, 0.6])
    assert merge_tiles([left, right], TWO).boxes.tolist() == [[30, 10, 130, 90], [70, 40, 80, 50]]


def test_a_fragment_taken_for_another_class_is_dropped():
    left, right = detections([80, 10, 100, 40], labels=1), detections([20, 10, 70, 40], 0.5)
    merged = merge_tiles([left, right], TWO)
    assert merged.boxes.tolist() == [[80, 10, 130, 40]] and merged.labels.tolist() == [0]


@pytest.mark.parametrize(('agnostic', 'labels'), [(False, [1, 0]), (True, [1])])
def test_classes_are_joined_only_if_agnostic(agnostic, labels):
    tiles = [detections([70, 10, 90, 30], 0.5), detections([10, 10, 30, 30], labels=1)]
    assert merge_tiles(tiles, TWO, agnostic).labels.tolist() == labels


def test_empty_tiles_give_no_boxes():
    assert merge_tiles([detections([]), detections([])], TWO).boxes.shape == (0, 4)
