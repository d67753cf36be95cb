"""Joining the boxes of several views."""

import pytest
import torch

from retina_plugin.models.extra import fusing
from retina_plugin.models.extra.fusing import ViewBoxes, fuse


def view(*rows):
    """From rows of x1, score and label. Each box is 20 px square."""
    x, scores, labels = torch.tensor(rows, dtype=torch.float32).reshape(-1, 3).T
    boxes = torch.stack([x, 0 * x, x + 20, 0 * x + 20], dim=1)
    return ViewBoxes(boxes, scores, labels.long())


def rows_of(found):
    boxes, scores, labels = found
    return [
        pytest.approx(row, abs=1e-5)
        for row in zip(boxes[:, 0].tolist(), scores.tolist(), labels.tolist())
    ]


def test_boxes_are_averaged_by_squared_score_and_a_miss_counts_as_nothing():
    views = [view((100, 0.9, 0), (0, 0.8, 0)), view((2.5, 0.4, 0), (0, 0.3, 1)), view()]
    # The second box weighs a quarter of the first, so the mean is a fifth of the way to it.
    wanted = [(0.5, 0.4, 0), (100, 0.3, 0), (0, 0.1, 1)]
    assert rows_of(fuse(views, 0.6)) == wanted


def test_a_view_counts_once_and_a_box_joins_the_better_of_two_objects():
    views = [view((0, 0.8, 0), (8, 0.6, 0), (-4, 0.4, 0)), view((4, 0.4, 0))]
    assert rows_of(fuse(views, 0.6)) == [(0, 0.6, 0), (8, 0.3, 0)]


def test_views_that_agree_give_their_own_boxes(monkeypatch):
    monkeypatch.setattr(fusing, '_BLOCK', 7)
    rows = [(30 * n + 0.1, 0.97**n, n % 3) for n in range(90)]
    boxes, scores, labels = one = view(*rows)
    found = fuse([one, one], 0.6)
    assert all(map(torch.equal, found, (boxes, scores, labels)))


def test_nothing_found_gives_nothing():
    assert [each.shape for each in fuse([view(), view()], 0.6)] == [(0, 4), (0,), (0,)]
