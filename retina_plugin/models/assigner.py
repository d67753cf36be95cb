"""`IgnoreStateAssigner`, which stands in for MMDetection's `MaxIoUAssigner`."""

import math
from collections.abc import Sequence
from typing import Any

from mmdet.registry import TASK_UTILS
from torch import Tensor

from retina_plugin.models.checks.assigner import check_settings
from retina_plugin.models.extra import topk_matching
from retina_plugin.models.fast.assigner import BatchAssigner
from retina_plugin.models.fast.fallback import record_methods
from retina_plugin.ops.boxes import Anchors, PaddedBoxes
from retina_plugin.ops.extra.aligned import Predictions
from retina_plugin.ops.fast.paths import takes_gpu_path
from retina_plugin.ops.matching import Matches, Rules, match


@TASK_UTILS.register_module()
@record_methods
class IgnoreStateAssigner(BatchAssigner):
    """Puts each anchor in one of three states, by its best IoU with a box.

        object       IoU >= pos_iou_thr, or the anchor is a box's best     class loss and box loss
        background   IoU < neg_iou_thr                                     class loss
        ignore       in between, on padding, or in an ignore region        no loss, no gradient

    `assign_states` in `ops/matching.py` applies these rules.

    It takes `MaxIoUAssigner`'s keys and gives its results, except that a box claims an anchor only
    at an IoU above 0, and ignore regions also hold on an image with no boxes.

    Args:
        pos_iou_thr: An anchor is an object from this IoU up.
        neg_iou_thr: It is background below this IoU, or within this (low, high) pair.
        neg_iou_inclusive: It is background at exactly `neg_iou_thr` too, as in keras-retinanet.
        sparse: On a CPU, skip the anchors that a box can't reach.
        adaptive_topk: Match as `ATSSAssigner` does with this `topk`, and not by fixed IoUs.
        aligned_topk: Each box takes this many of the anchors that predict it best, as in
            `TaskAlignedAssigner`. It overrides `adaptive_topk`. See `extra/topk_matching.py`.

    Raises:
        UserError: A threshold is out of range, or a `topk` is set while an override or the
            `iou_calculator` needs the whole matrix of overlaps.
    """

    def __init__(
        self,
        pos_iou_thr: float = 0.5,
        neg_iou_thr: float | Sequence[float] = 0.4,
        *args: Any,
        neg_iou_inclusive: bool = False,
        sparse: bool = True,
        adaptive_topk: int | None = None,
        aligned_topk: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(pos_iou_thr, neg_iou_thr, *args, **kwargs)
        self.neg_iou_inclusive = neg_iou_inclusive
        self.sparse = sparse
        self.adaptive_topk = adaptive_topk
        self.aligned_topk = aligned_topk
        check_settings(self)

    @property
    def rules(self) -> Rules:
        """The current settings. Hooks such as Dynamic R-CNN's change them during training."""
        if isinstance(self.neg_iou_thr, Sequence):
            low, high = self.neg_iou_thr
        else:
            low, high = 0, self.neg_iou_thr
        return Rules(
            object_iou=self.pos_iou_thr,
            background_iou=(low, high),
            background_inclusive=self.neg_iou_inclusive,
            claim_iou=self.min_pos_iou if self.match_low_quality else math.inf,
            claim_ties=self.gt_max_assign_all,
            region_iof=self.ignore_iof_thr,
            region_share_of_anchor=self.ignore_wrt_candidates,
        )

    def match(
        self,
        anchors: Anchors,
        boxes: PaddedBoxes,
        regions: PaddedBoxes | None = None,
        excluded: Tensor | None = None,
        counts: Sequence[int] | None = None,
        predictions: Predictions | None = None,
        labels: Tensor | None = None,
    ) -> Matches:
        """Match a batch's anchors to its boxes.

        Args:
            regions: Ignore regions, such as crowds.
            excluded: (B, N) bool, anchors to ignore whatever they overlap.
            counts: For `adaptive_topk`, the number of anchors on each level.
            predictions: For `aligned_topk`, each anchor's predicted scores and box.
            labels: For `aligned_topk`, the (B, M) classes of the boxes.
        """
        if self.aligned_topk is not None:
            return topk_matching.aligned(
                self, anchors, boxes, regions, excluded, predictions, labels
            )
        if self.adaptive_topk is not None:
            return topk_matching.adaptive(self, anchors, boxes, regions, excluded, counts)
        sparse = self.sparse and not takes_gpu_path(anchors.boxes.device)
        return match(anchors, boxes, self.rules, regions, excluded, sparse)


def reads_predictions(assigner: Any) -> bool:
    """Whether the assigner needs the network's output. It may be an assigner of any class."""
    return isinstance(assigner, IgnoreStateAssigner) and assigner.aligned_topk is not None
