"""The loss, the matching and the prior together make a model that finds what it was shown."""

import math

import pytest
from helpers.squares import train


def test_a_model_learns_drawn_squares():
    result = train()
    # With the prior, nearly all of the first loss is the objects': alpha (1 - pi)^2 (-log pi).
    assert result.first_loss == pytest.approx(0.25 * 0.99**2 * -math.log(0.01), rel=0.05)
    assert result.found >= 0.95
    assert result.score > 0.6
    assert result.iou > 0.75
    assert result.background < 0.02
