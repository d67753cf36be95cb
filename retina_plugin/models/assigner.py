"""`IgnoreStateAssigner`, which stands in for MMDetection's `MaxIoUAssigner`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from mmdet.models.task_modules import AssignResult, BboxOverlaps2D, MaxIoUAssigner
from mmdet.models.task_modules.assigners.max_iou_assigner import perm_repeat_bboxes
from mmdet.registry import TASK_UTILS
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from retina_plugin.errors import UserError
from retina_plugin.models.fast.fallback import overrides, overrides_behind, remembered, steps_aside
from retina_plugin.ops import matching
from retina_plugin.ops.adaptive import match_adaptively
from retina_plugin.ops.extra.aligned import Predictions, match_aligned
from retina_plugin.ops.fast.paths import takes_gpu_path
from retina_plugin.ops.matching import Anchors, AnchorState, Matches, Padded, Rules
from retina_plugin.ops.overlaps import best_overlaps

remembered(BboxOverlaps2D)


@TASK_UTILS.register_module()
@remembered
class IgnoreStateAssigner(MaxIoUAssigner):
    """Makes each anchor object, background or ignore. The rules are in `ops/matching.py`.

    It takes `MaxIoUAssigner`'s keys and gives its results, except that a box claims an anchor only
    at an IoU above 0, and ignore regions also hold on an image with no boxes. Memory is bounded,
    so `gpu_assign_thr` has nothing to do. With an `iou_calculator` of another kind, or in a
    subclass that overrides `assign_wrt_overlaps`, it builds the whole matrix as stock does.

    Args:
        pos_iou_thr: An anchor is an object from this IoU up.
        neg_iou_thr: It is background below this IoU, or within this (low, high) pair.
        neg_iou_inclusive: It is background at exactly `neg_iou_thr` too, as in keras-retinanet.
        sparse: On a CPU, skip the anchors that a box can't reach.
        adaptive_topk: Match as `ATSSAssigner` does with this `topk`, in place of by fixed IoUs. The
            rules are in `ops/adaptive.py`. `match_low_quality` gives every box an anchor, and an
            `ignore_iof_thr` above 0 turns ignore regions on.
        aligned_topk: In place of either, each box takes this many of the anchors that predict it
            best, as in `TaskAlignedAssigner`. The rules are in `ops/aligned.py`. Those two keys
            work alike, and `assign` needs the anchors' predicted `scores` and `bboxes`.

    Raises:
        UserError: A threshold is out of range, or a `topk` is set where the matrix is needed.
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
        self.neg_iou_inclusive, self.sparse = neg_iou_inclusive, sparse
        self.adaptive_topk, self.aligned_topk = adaptive_topk, aligned_topk
        for name, topk in self._topks():
            if not (isinstance(topk, int) and topk > 0):
                raise UserError(f'{name} must be 1 or more, or None, not {topk!r}.')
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
        self._refuse_topk_with_matrix()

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

    def matrix_users(self) -> Iterator[str]:
        """Whatever needs the whole matrix of overlaps, in words."""
        calculator = self.iou_calculator
        if type(calculator) is not BboxOverlaps2D or calculator.dtype:
            yield f'iou_calculator is {calculator}'
        yield from overrides(calculator, '__call__')
        yield from overrides(self, 'assign_wrt_overlaps')
        yield from overrides_behind(self, IgnoreStateAssigner, 'assign')

    def _topks(self) -> list[tuple[str, int]]:
        named = ('aligned_topk', self.aligned_topk), ('adaptive_topk', self.adaptive_topk)
        return [(name, topk) for name, topk in named if topk is not None]

    def _refuse_topk_with_matrix(self) -> None:
        for (name, _), reason in zip(self._topks(), self.matrix_users()):
            raise UserError(
                f'{name} does not match by a matrix of overlaps, but {reason}. '
                f'Set {name}=None, or override `assign`.'
            )

    def match(
        self,
        anchors: Anchors,
        boxes: Padded,
        regions: Padded | None = None,
        excluded: Tensor | None = None,
        counts: Sequence[int] | None = None,
        predictions: Predictions | None = None,
        labels: Tensor | None = None,
    ) -> Matches:
        """Match a batch's anchors, `counts` to a level, but for those in the mask `excluded`.

        Only `aligned_topk` needs the `predictions`, and the (B, M) `labels` of the boxes.
        """
        if not self._topks():
            sparse = self.sparse and not takes_gpu_path(anchors.boxes.device)
            return matching.match(anchors, boxes, self.rules, regions, excluded, sparse)
        rest = regions if self.ignore_iof_thr > 0 else None, excluded, self.match_low_quality
        if self.aligned_topk is not None:
            if predictions is None or labels is None:
                raise UserError(
                    "aligned_topk needs each anchor's predicted scores and box, which this head "
                    "does not give. Use type='PriorRetinaHead', or set aligned_topk=None."
                )
            return match_aligned(anchors, predictions, boxes, labels, self.aligned_topk, *rest)
        assert self.adaptive_topk is not None
        if counts is None or sum(counts) != len(anchors):
            raise UserError(
                "adaptive_topk needs each level's number of anchors, which this head does not "
                "give. Use type='PriorRetinaHead', or pass num_level_priors to `assign`."
            )
        return match_adaptively(anchors, counts, boxes, self.adaptive_topk, *rest)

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
        self._refuse_topk_with_matrix()
        if gt_instances_ignore is not None and 'bboxes' not in gt_instances_ignore:
            gt_instances_ignore = None
        if steps_aside(self, 'Matching in bounded memory', self.matrix_users()):
            return super().assign(pred_instances, gt_instances, gt_instances_ignore, **kwargs)
        boxes, regions = get_box_tensor(gt_instances.bboxes), None
        if self.perm_repeat_gt_cfg is not None and len(boxes):
            boxes = perm_repeat_bboxes(boxes, self.iou_calculator, self.perm_repeat_gt_cfg)
        if gt_instances_ignore is not None:
            regions = Padded.of_one(get_box_tensor(gt_instances_ignore.bboxes))
        anchors = Anchors(get_box_tensor(pred_instances.priors)[:, :4])
        counts = num_level_priors or gt_instances.get('num_level_priors')
        predicted, labels = None, gt_instances.labels.long()[None]
        if 'scores' in pred_instances and 'bboxes' in pred_instances:
            guessed = get_box_tensor(pred_instances.bboxes)
            predicted = Predictions(pred_instances.scores[None], guessed[None])
        found = self.match(anchors, Padded.of_one(boxes), regions, None, counts, predicted, labels)
        return _as_result(found, gt_instances.labels)

    def assign_wrt_overlaps(self, overlaps: Tensor, gt_labels: Tensor) -> AssignResult:
        """The same rules on a (boxes, anchors) matrix, where -1 marks an anchor to ignore."""
        behind = next(overrides_behind(self, IgnoreStateAssigner, 'assign_wrt_overlaps'), None)
        if behind and self.neg_iou_inclusive:
            raise UserError(f'neg_iou_inclusive cannot be honoured, because {behind}.')
        if behind or not overlaps.numel():
            return super().assign_wrt_overlaps(overlaps, gt_labels)
        rules = self.rules
        found = best_overlaps(overlaps.nan_to_num(0, 0, 0)[None], rules.claim_iou, rules.claim_ties)
        return _as_result(matching.decide(found, rules, found.iou < 0), gt_labels)


def _as_result(matches: Matches, labels: Tensor) -> AssignResult:
    state, box, iou = (values[0] for values in matches[:3])
    gt_inds = torch.where(state == AnchorState.OBJECT, box + 1, state)
    labels = torch.nn.functional.pad(labels.long(), (1, 0), value=-1)
    result = AssignResult(len(labels) - 1, gt_inds, iou, labels[gt_inds.clamp(min=0)])
    if matches.quality is not None:
        result.set_extra_property('quality', matches.quality[0])
    return result


def reads_predictions(assigner: Any) -> bool:
    """Whether the network must run before this assigner, which may be of any class."""
    return isinstance(assigner, IgnoreStateAssigner) and assigner.aligned_topk is not None
