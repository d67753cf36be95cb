"""The vote, against figures worked by hand and a loop over the manual's rule."""

import itertools
import math

import pytest
import torch
from torchvision.ops import box_iou

from retina_plugin.ops.extra.voting import vote

BOX = [0.0, 0, 10, 10]


def in_a_row(scores, boxes):
    """The scores and boxes of one row of cells, with one class, after the vote."""
    logits = torch.tensor(scores).logit().view(1, -1, 1)
    (logits,), (boxes,) = vote([logits], [torch.tensor([boxes])], [(1, len(scores))])
    return logits.sigmoid().flatten().tolist(), boxes[0].tolist()


def restored(score):
    return 1.75 * score / (1 - score + 1.75 * score)


def test_a_box_with_no_like_neighbour_stays_and_keeps_a_third_of_its_score():
    boxes = [BOX, [10.0, 0, 20, 10]]
    scores, moved = in_a_row([0.6, 0.9], boxes)
    assert scores == pytest.approx([restored(0.2), restored(0.3)])
    assert moved == boxes


def test_each_equal_neighbour_adds_a_vote():
    scores, _ = in_a_row([0.5] * 3, [BOX] * 3)
    assert scores == pytest.approx([restored(0.5 * n / (n + 2)) for n in (2, 3, 2)])


def test_a_box_moves_towards_a_neighbour_by_their_overlap_and_scores():
    _, moved = in_a_row([0.199, 0.799], [BOX, [0.0, 0, 10, 8]])
    share = 0.8 * 0.8**6 / (0.2 + 0.8 * 0.8**6)
    assert moved[0] == pytest.approx([0, 0, 10, 10 - 2 * share])


def test_extreme_logits_and_boxes_with_no_area_give_finite_results():
    logits = torch.tensor([-1e4, -200, 0, 200, 1e4]).view(1, 5, 1)
    boxes = torch.tensor([[[3.0, 3, 3, 3]] * 5])
    (after,), (moved,) = vote([logits], [boxes], [(1, 5)])
    assert after.isfinite().all() and (after.flatten().diff() >= 0).all()
    assert torch.equal(moved, boxes)


def test_large_boxes_vote_in_float16():
    logits, boxes = torch.zeros(1, 2, 1), torch.tensor([[[0.0, 0, 640, 640], [0, 0, 640, 600]]])
    wanted, found = (
        vote([logits], [boxes], [(1, 2)]),
        vote([logits.half()], [boxes.half()], [(1, 2)]),
    )
    torch.testing.assert_close(found, wanted, rtol=2e-3, atol=5e-3, check_dtype=False)


@pytest.mark.parametrize('sizes', [[(5, 7), (3, 4), (2, 2), (1, 1)], [(1, 6), (1, 3)], [(3, 3)]])
@pytest.mark.parametrize('shapes', [1, 2])
def test_every_anchor_follows_the_rule(sizes, shapes):
    torch.manual_seed(0)
    logits = [torch.randn(2, math.prod(size) * shapes, 3) * 2 for size in sizes]
    boxes = [torch.rand(*level.shape[:2], 4) * 2 + torch.tensor(BOX) for level in logits]
    after, moved = vote(logits, boxes, sizes)

    def voters(level, y, x, shape):
        for other, (height, width) in enumerate(sizes):
            middle = y * height // sizes[level][0], x * width // sizes[level][1]
            for row, column in itertools.product(range(height), range(width)):
                if max(abs(other - level), abs(row - middle[0]), abs(column - middle[1])) <= 1:
                    yield other, (row * width + column) * shapes + shape

    for image, (level, size) in itertools.product(range(2), enumerate(sizes)):
        for at, place in enumerate(itertools.product(*map(range, size), range(shapes))):
            heard = list(voters(level, *place))
            theirs = torch.stack([boxes[other][image, row] for other, row in heard])
            best = torch.stack([logits[other][image, row].max() for other, row in heard]).sigmoid()
            weights = box_iou(boxes[level][image, at, None], theirs)[0] ** 6 * (best + 0.001)
            scores = logits[level][image, at].sigmoid()
            n = weights.sum() / (scores.max() + 0.001)
            torch.testing.assert_close(moved[level][image, at], weights @ theirs / weights.sum())
            wanted = restored(scores * n / (n + 2))
            torch.testing.assert_close(after[level][image, at].sigmoid(), wanted)
