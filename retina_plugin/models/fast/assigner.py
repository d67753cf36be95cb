"""MMDetection's interface for one image, on top of an assigner that matches whole batches."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models.task_modules import AssignResult, BboxOverlaps2D, MaxIoUAssigner
from mmdet.models.task_modules.assigners.max_iou_assigner import perm_repeat_bboxes
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from retina_plugin.errors import UserError
from retina_plugin.models.checks.assigner import refuse_topk_with_matrix
from retina_plugin.models.fast.fallback import (
    falls_back,
    overrides,
    overrides_in_bases,
    record_methods,
)
from retina_plugin.ops.boxes import Anchors, PaddedBoxes
from retina_plugin.ops.extra.aligned import Predictions
from retina_plugin.ops.matching import AnchorState, Matches, assign_states
from retina_plugin.ops.overlaps import best_overlaps

record_methods(BboxOverlaps2D)


class BatchAssigner(MaxIoUAssigner):
    """The base of `IgnoreStateAssigner`. It builds MMDetection's methods on `match` and `rules`.

    Matching takes bounded memory, so `gpu_assign_thr` has no effect. With an `iou_calculator` of
    another kind, or an override of `assign_wrt_overlaps`, the whole matrix of overlaps is built.
    """

    def full_iou_matrix_reasons(self) -> Iterator[str]:
        """The reasons why the whole matrix of overlaps must be built."""
        calculator = self.iou_calculator
        is_default = type(calculator) is BboxOverlaps2D and not calculator.dtype
        if not is_default:
            yield f'iou_calculator is {calculator}'
        yield from overrides(calculator, '__call__')
        yield from overrides(self, 'assign_wrt_overlaps')
        yield from overrides_in_bases(self, BatchAssigner, 'assign')

    @torch.no_grad()
    def assign(
        self,
        pred_instances: InstanceData,
        gt_instances: InstanceData,
        gt_instances_ignore: InstanceData | None = None,
        num_level_priors: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> AssignResult:
        """Match one image's anchors to its boxes.

        The result's `gt_inds` is -1 for ignore, 0 for background, and the box's index + 1 for an
        object.
        """
        refuse_topk_with_matrix(self)
        if gt_instances_ignore is not None and 'bboxes' not in gt_instances_ignore:
            gt_instances_ignore = None
        if falls_back(self, 'Matching in bounded memory', self.full_iou_matrix_reasons()):
            return super().assign(pred_instances, gt_instances, gt_instances_ignore, **kwargs)

        boxes = get_box_tensor(gt_instances.bboxes)
        if self.perm_repeat_gt_cfg is not None and len(boxes):
            boxes = perm_repeat_bboxes(boxes, self.iou_calculator, self.perm_repeat_gt_cfg)
        regions = None
        if gt_instances_ignore is not None:
            regions = PaddedBoxes.of_one(get_box_tensor(gt_instances_ignore.bboxes))
        anchor_boxes = get_box_tensor(pred_instances.priors)[:, :4]
        matches = self.match(
            Anchors(anchor_boxes),
            PaddedBoxes.of_one(boxes),
            regions,
            counts=num_level_priors or gt_instances.get('num_level_priors'),
            predictions=_predictions_in(pred_instances),
            labels=gt_instances.labels.long()[None],
        )
        return _as_assign_result(matches, gt_instances.labels)

    def assign_wrt_overlaps(self, overlaps: Tensor, gt_labels: Tensor) -> AssignResult:
        """Match by a (boxes, anchors) matrix of overlaps, where -1 marks an anchor to ignore."""
        changes = list(overrides_in_bases(self, BatchAssigner, 'assign_wrt_overlaps'))
        if changes and self.neg_iou_inclusive:
            raise UserError(f'neg_iou_inclusive cannot be honoured, because {changes[0]}.')
        if changes or overlaps.numel() == 0:
            return super().assign_wrt_overlaps(overlaps, gt_labels)
        rules = self.rules
        matrix = overlaps.nan_to_num(nan=0, posinf=0, neginf=0)[None]
        best = best_overlaps(matrix, rules.claim_iou, rules.claim_ties)
        matches = assign_states(best, rules, excluded=best.iou < 0)
        return _as_assign_result(matches, gt_labels)


def _predictions_in(instances: InstanceData) -> Predictions | None:
    if 'scores' not in instances or 'bboxes' not in instances:
        return None
    return Predictions(instances.scores[None], get_box_tensor(instances.bboxes)[None])


def _as_assign_result(matches: Matches, gt_labels: Tensor) -> AssignResult:
    """MMDetection's `AssignResult`, from the matches of a batch that holds one image."""
    state = matches.state[0]
    # Ignore and background have the same numbers as in stock's `gt_inds`.
    gt_inds = torch.where(state == AnchorState.OBJECT, matches.box[0] + 1, state)
    # Entry 0 is the label -1, which MMDetection gives to every anchor that holds no object.
    labels_by_gt_ind = F.pad(gt_labels.long(), (1, 0), value=-1)
    labels = labels_by_gt_ind[gt_inds.clamp(min=0)]
    result = AssignResult(len(gt_labels), gt_inds, matches.iou[0], labels)
    if matches.quality is not None:
        result.set_extra_property('quality', matches.quality[0])
    return result
