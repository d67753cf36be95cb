"""Training on data in which some objects were never given a box."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from retina_plugin.models.targets.anchor_targets import Targets
from retina_plugin.ops.layout import as_rows
from retina_plugin.ops.matching import AnchorState

# Above this IoU with a labelled box, a high score is put down to that box, not to a missing label.
_NEAR_A_BOX = 0.2


@torch.no_grad()
def ignore_likely_objects(
    logits: Sequence[Tensor], targets: Targets, classes: int, threshold: float
) -> Targets:
    """Ignore the background anchors, away from every box, that score over `threshold`."""
    assert targets.iou is not None
    best_logits = []
    for level in logits:
        rows = as_rows(level, classes).unflatten(0, (len(level), -1))  # (B, anchors, classes)
        if targets.labelled is not None:
            # A class that the image does not label adds no loss, so its score is left out.
            rows = rows.masked_fill(~targets.labelled[:, None, :], -torch.inf)
        best_logits.append(rows.amax(dim=2))
    best_logit_of_anchor = torch.cat(best_logits, dim=1)  # (B, N)
    best_scores = best_logit_of_anchor.float().sigmoid()

    is_background = targets.state == AnchorState.BACKGROUND
    is_likely_object = is_background & (best_scores > threshold) & (targets.iou < _NEAR_A_BOX)
    return replace(targets, state=targets.state.masked_fill(is_likely_object, AnchorState.IGNORE))
