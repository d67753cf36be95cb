"""`IgnoreStateAssigner`'s two other ways to match. Their rules are in `ops/extra/`.

In both, `match_low_quality` gives every box an anchor, and an `ignore_iof_thr` above 0 turns ignore
regions on. For `aligned_topk`, `assign` needs the anchors' predicted `scores` and `bboxes`.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from retina_plugin.errors import UserError
from retina_plugin.ops.boxes import Anchors, PaddedBoxes
from retina_plugin.ops.extra.adaptive import match_adaptively
from retina_plugin.ops.extra.aligned import Predictions, match_aligned
from retina_plugin.ops.matching import Matches


def adaptive(
    assigner: Any,
    anchors: Anchors,
    boxes: PaddedBoxes,
    regions: PaddedBoxes | None,
    excluded: Tensor | None,
    counts: Sequence[int] | None,
) -> Matches:
    """The assigner's `match` with `adaptive_topk`."""
    if counts is None or sum(counts) != len(anchors):
        raise UserError(
            "adaptive_topk needs each level's number of anchors, which this head does not "
            "give. Use type='PriorRetinaHead', or pass num_level_priors to `assign`."
        )
    return match_adaptively(
        anchors,
        counts,
        boxes,
        top_k=assigner.adaptive_topk,
        regions=regions if assigner.ignore_iof_thr > 0 else None,
        excluded=excluded,
        match_every_box=assigner.match_low_quality,
    )


def aligned(
    assigner: Any,
    anchors: Anchors,
    boxes: PaddedBoxes,
    regions: PaddedBoxes | None,
    excluded: Tensor | None,
    predictions: Predictions | None,
    labels: Tensor | None,
) -> Matches:
    """The assigner's `match` with `aligned_topk`."""
    if predictions is None or labels is None:
        raise UserError(
            "aligned_topk needs each anchor's predicted scores and box, which this head "
            "does not give. Use type='PriorRetinaHead', or set aligned_topk=None."
        )
    return match_aligned(
        anchors,
        predictions,
        boxes,
        labels,
        top_k=assigner.aligned_topk,
        regions=regions if assigner.ignore_iof_thr > 0 else None,
        excluded=excluded,
        match_every_box=assigner.match_low_quality,
    )
