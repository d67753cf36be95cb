"""`IgnoreStateAssigner`, which stands in for MMDetection's `MaxIoUAssigner`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models.task_modules import AssignResult, BboxOverlaps2D, MaxIoUAssigner
from mmdet.models.task_modules.assigners.max_iou_assigner import perm_repeat_bboxes
from mmdet.registry import TASK_UTILS
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from retina_plugin.errors import UserError
from retina_plugin.ops.adaptive import match_adaptively
from retina_plugin.ops.matching import Anchors, AnchorState, Matches, Rules, match


@TASK_UTILS.register_module()
class IgnoreStateAssigner(MaxIoUAssigner):
    """Makes each anchor object, background or ignore. The rules are in `ops/matching.py`.

    It takes `MaxIoUAssigner`'s keys and gives its results, except that a box claims an anchor only
    at an IoU above 0, and ignore regions also hold on an image with no boxes. Memory is bounded,
    so `gpu_assign_thr` has nothing to do.

    Args:
        pos_iou_thr: An anchor is an object from this IoU up.
        neg_iou_thr: It is background below this IoU, or within this (low, high) pair.
        neg_iou_inclusive: It is background at exactly `neg_iou_thr` too, as in keras-retinanet.
        sparse: On a CPU, skip the anchors that a box can't reach.
        adaptive_topk: Match as `ATSSAssigner` does with this `topk`, in place of by fixed IoUs. The
            rules are in `ops/adaptive.py`. `match_low_quality` gives every box an anchor, and an
            `ignore_iof_thr` above 0 turns ignore regions on.

    Raises:
        UserError: A threshold is out of range, or `iou_calculator` is not plain 2D IoU.
    """

    def __init__(
        self,
        pos_iou_thr: float = 0.5,
        neg_iou_thr: float | Sequence[float] = 0.4,
        *args: Any,
        neg_iou_inclusive: bool = False,
        sparse: bool = True,
        adaptive_topk: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(pos_iou_thr, neg_iou_thr, *args, **kwargs)
        self.neg_iou_inclusive, self.sparse = neg_iou_inclusive, sparse
        self.adaptive_topk = adaptive_topk
        if adaptive_topk is not None and not (isinstance(adaptive_topk, int) and adaptive_topk > 0):
            raise UserError(f'adaptive_topk must be 1 or more, or None, not {adaptive_topk!r}.')
        if type(self.iou_calculator) is not BboxOverlaps2D or self.iou_calculator.dtype:
            raise UserError(
                f'IgnoreStateAssigner computes float32 2D IoU in bounded memory, and cannot use '
                f'iou_calculator={self.iou_calculator}. Remove that key, or use MaxIoUAssigner.'
            )
        try:
            low, high = self.rules.background_iou
            ordered = 0 <= low <= high <= pos_iou_thr <= 1
        except (TypeError, ValueError):
            ordered = False
        if not ordered:
            raise UserError(
                'The assigner needs 0 <= neg_iou_thr <= pos_iou_thr <= 1, but has '
                f'neg_iou_thr={neg_iou_thr!r} and pos_iou_thr={pos_iou_thr!r}.'
            )

    @property
    def rules(self) -> Rules:
        """The current settings. Hooks such as Dynamic R-CNN's change them during training."""
        neg = self.neg_iou_thr
        low, high = neg if isinstance(neg, Sequence) else (0, neg)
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
        gt_instances: InstanceData,
        gt_instances_ignore: InstanceData | None = None,
        excluded: Tensor | None = None,
        counts: Sequence[int] | None = None,
    ) -> Matches:
        """Match prepared anchors, `counts` to a level, but for those in the mask `excluded`."""
        boxes = get_box_tensor(gt_instances.bboxes).reshape(-1, 4)
        if self.perm_repeat_gt_cfg is not None and len(boxes):
            boxes = perm_repeat_bboxes(boxes, self.iou_calculator, self.perm_repeat_gt_cfg)
        regions = None
        if gt_instances_ignore is not None and 'bboxes' in gt_instances_ignore:
            regions = get_box_tensor(gt_instances_ignore.bboxes).reshape(-1, 4)
        if self.adaptive_topk is None:
            sparse = self.sparse and anchors.boxes.device.type == 'cpu'
            return match(anchors, boxes, self.rules, regions, excluded, sparse)
        if counts is None:
            raise UserError(
                "adaptive_topk needs each level's number of anchors, which this head does not "
                "give. Use type='PriorRetinaHead'."
            )
        regions = regions if self.ignore_iof_thr > 0 else None
        return match_adaptively(
            anchors, counts, boxes, self.adaptive_topk, regions, excluded, self.match_low_quality
        )

    @torch.no_grad()
    def assign(
        self,
        pred_instances: InstanceData,
        gt_instances: InstanceData,
        gt_instances_ignore: InstanceData | None = None,
        num_level_priors: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> AssignResult:
        """`gt_inds` is -1 for ignore, 0 for background, and the box's index + 1 for an object."""
        anchors = Anchors(get_box_tensor(pred_instances.priors)[:, :4])
        state, box, iou = self.match(
            anchors, gt_instances, gt_instances_ignore, counts=num_level_priors
        )
        gt_inds = torch.where(state == AnchorState.OBJECT, box + 1, state)
        labels = torch.nn.functional.pad(gt_instances.labels.long(), (1, 0), value=-1)
        return AssignResult(len(labels) - 1, gt_inds, iou, labels[gt_inds.clamp(min=0)])
