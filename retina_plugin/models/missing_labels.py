"""Training on data in which some objects were never given a box."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class MissingLabels:
    """Changes the loss of the background anchors that the model is sure are objects."""

    score: float = 0.3
    weight: float = 0.0
    iou: float = 0.2
    target: float = 1.0

    @torch.no_grad()
    def revise(
        self, logits: Tensor, targets: Any, labels: Tensor, weights: Tensor, scores: Any
    ) -> Any:
        best, guess = logits.permute(0, 2, 3, 1).reshape(*labels.shape, -1).max(dim=2)
        sure = (best.float().sigmoid() > self.score) & (targets.state == 0)
        sure &= targets.iou < self.iou
        if scores is not None:
            scores = scores.masked_fill(sure, self.target)
        return torch.where(sure, guess, labels), weights.masked_fill(sure, self.weight), scores
