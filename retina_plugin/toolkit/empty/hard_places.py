"""Where a model raises false alarms in empty images, and so what it should train on next."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from retina_plugin.runtime.boxes import Boxes
from retina_plugin.toolkit.empty.samples import Pick

HARD_PLACES = 'hard_places'  # In the message hub, and so in checkpoints: `HardPlaces.state`.
_PLACES = 5  # Kept for a view.
_ANYWHERE = 0.1  # Every view is also drawn, at a random place, as if it had this score there.
_GAMMA = 2  # As in focal loss: twice the score is drawn four times as often.
_AGAIN = 1 / 3  # The share of a survey that looks again at the hardest views.


class HardPlaces:
    """The strongest boxes of each view, from the last time that the model looked at it.

    Args:
        views: How many there are.
        digest: What they are. Another digest's `state` is not taken up.
    """

    def __init__(self, views: int, digest: str) -> None:
        self.digest = digest
        self.round = -1
        self.boxes = np.zeros((views, _PLACES, 4), np.float32)
        self.scores = np.zeros((views, _PLACES), np.float32)
        self.looked = np.full(views, -1)  # The round.
        self._add_up()

    def state(self) -> dict[str, Any]:
        arrays = {name: torch.tensor(getattr(self, name)) for name in ('boxes', 'scores', 'looked')}
        return dict(arrays, digest=self.digest, round=self.round)

    def take_up(self, state: Mapping[str, Any] | None) -> None:
        if state and state['digest'] == self.digest:
            self.boxes = state['boxes'].numpy()
            self.scores = state['scores'].numpy()
            self.looked = state['looked'].numpy()
            self.round = state['round']
            self._add_up()

    def due(self, count: int, rng: np.random.Generator) -> list[int]:
        """The views to look at: some of the hardest, and those that have waited longest."""
        hardness = self.scores.max(axis=1)
        hardest = np.argsort(-hardness, kind='stable')[: int(count * _AGAIN)]
        wait = self.looked + rng.random(len(self.looked))
        wait[hardest[hardness[hardest] > _ANYWHERE]] = -np.inf
        return sorted(np.argsort(wait, kind='stable')[:count].tolist())

    def note(self, found: Mapping[int, Boxes]) -> None:
        """Take what was found, by view, in this round."""
        for view, boxes in found.items():
            best = boxes.best_first().select(slice(_PLACES))
            self.looked[view] = self.round
            self.scores[view] = 0
            self.scores[view, : len(best)] = best.scores
            self.boxes[view, : len(best)] = best.boxes
        self._add_up()

    def _add_up(self) -> None:
        scores = np.c_[np.nan_to_num(self.scores), np.full(len(self.scores), _ANYWHERE)]
        self._totals = np.cumsum(scores**_GAMMA)

    def draw(self, count: int, rng: np.random.Generator) -> list[Pick]:
        """Places to train on. As false alarms fade, more are drawn from anywhere."""
        drawn = np.searchsorted(self._totals, rng.random(count) * self._totals[-1], side='right')
        return [
            Pick(view, tuple(self.boxes[view, place].tolist()) if place < _PLACES else None)
            for view, place in (divmod(index, _PLACES + 1) for index in drawn.tolist())
        ]
