from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from retina_plugin.runtime.boxes import Boxes
from retina_plugin.runtime.merging import best_class_only, merge, pairwise_iou
from retina_plugin.runtime.path import Rules, Sight, detect
from retina_plugin.runtime.tiles import tile_windows


def detections(boxes, scores=0.9, labels=0):
    boxes = np.array(boxes, dtype=np.float32).reshape(-1, 4)
    return Boxes(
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
    merged = merge([seen_from(window, objects, rng) for window in windows], windows)
    assert len(merged) == len(objects)
    assert np.abs(objects[:, None] - merged.boxes).max(axis=2).min(axis=1).max() < 1e-3
    assert (np.diff(merged.scores) <= 0).all()


TWO = np.array([[0, 0, 100, 100], [60, 0, 160, 100]])


def test_a_small_object_inside_a_large_one_of_its_class_survives():
    left = detections([[30, 10, 100, 90], [70, 40, 80, 50]], [0.9, 0.8])
    right = detections([[0, 10, 70, 90], [10, 40, 20, 50]], [0.7, 0.6])
    assert merge([left, right], TWO).boxes.tolist() == [[30, 10, 130, 90], [70, 40, 80, 50]]


def test_a_fragment_taken_for_another_class_is_dropped():
    left, right = detections([80, 10, 100, 40], labels=1), detections([20, 10, 70, 40], 0.5)
    merged = merge([left, right], TWO)
    assert merged.boxes.tolist() == [[80, 10, 130, 40]] and merged.labels.tolist() == [0]


def kept(tiles, **rules):
    """What `detect` keeps of an image whose tiles are `TWO`."""
    image = SimpleNamespace(size=(160, 100), within=tuple)
    ((found, _),) = detect([image], lambda _: map(Sight, tiles), Rules(tile=100, **rules))
    return found


@pytest.mark.parametrize(('same_object', 'labels'), [(1, [1, 0]), (0.7, [1])])
def test_classes_are_joined_only_if_asked(same_object, labels):
    tiles = [detections([70, 10, 90, 30], 0.5), detections([10, 10, 30, 30], labels=1)]
    assert kept(tiles, same_object=same_object).labels.tolist() == labels


@pytest.mark.parametrize('label', [0, 1])
@pytest.mark.parametrize('threshold', [0, 0.2, 0.5])
def test_an_object_across_a_seam_is_one_whole_box_at_any_threshold(threshold, label):
    tiles = [detections([20, 10, 100, 40], 0.6), detections([0, 10, 80, 40], 0.25, label)]
    found = kept(tiles, thresholds=threshold, same_object=0.7)
    assert found.boxes.tolist() == [[20, 10, 140, 40]] and found.scores == pytest.approx([0.6])


def test_the_best_class_of_many_boxes_is_what_a_plain_search_keeps():
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, (300, 40), (700, 2))
    boxes = np.c_[corners, corners + rng.uniform(20, 40, corners.shape)]
    found = detections(boxes, labels=rng.integers(3, size=700))
    iou, expected = box_iou(*[torch.from_numpy(found.boxes)] * 2).numpy(), []
    for row, label in enumerate(found.labels):
        if not ((iou[row, expected] > 0.7) & (found.labels[expected] != label)).any():
            expected.append(row)
    assert np.flatnonzero(best_class_only(found, 0.7)).tolist() == expected
    assert len(expected) < 600


def test_empty_tiles_give_no_boxes():
    assert merge([detections([]), detections([])], TWO).boxes.shape == (0, 4)


@pytest.mark.parametrize('dtype', [np.float32, np.float64])
def test_the_iou_has_the_bits_of_torchvisions(dtype):
    corners = np.random.default_rng(0).uniform(0, 100, (200, 2, 2))
    boxes = np.sort(corners, axis=1).reshape(-1, 4).astype(dtype)
    boxes[0] = 5  # No area.
    expected = box_iou(torch.from_numpy(boxes[:80]), torch.from_numpy(boxes)).numpy()
    np.testing.assert_array_equal(pairwise_iou(boxes[:80], boxes), expected, strict=True)
