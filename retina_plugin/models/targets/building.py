"""Matching a batch with the head's assigner and sampler."""

from collections.abc import Iterator, Sequence

import torch
from mmdet.models.task_modules import PseudoSampler
from mmengine.structures import InstanceData
from torch import Tensor

from retina_plugin.models.assigner import IgnoreStateAssigner, reads_predictions
from retina_plugin.models.fast.fallback import falls_back, overrides, record_methods
from retina_plugin.models.targets.anchor_cache import Grid
from retina_plugin.models.targets.anchor_targets import BoxTable, Matching, Targets
from retina_plugin.models.targets.box_coding import decode_boxes
from retina_plugin.models.targets.ground_truth import GroundTruth, collate_ground_truth
from retina_plugin.models.targets.per_image import match_each_image
from retina_plugin.models.targets.protocol import Head
from retina_plugin.ops.extra.aligned import Predictions
from retina_plugin.ops.fast.constants import constant, widen
from retina_plugin.ops.fast.paths import takes_gpu_path
from retina_plugin.ops.layout import rows_by_image
from retina_plugin.ops.matching import AnchorState, Rules, match

record_methods(PseudoSampler)

# The box in row 0 of a `BoxTable`, which anchors with no object point to. Any box with an area
# will do, so that its offsets are finite.
_STAND_IN_BOX = (0.0, 1.0, 2.0, 3.0)


def build_targets(
    head: Head,
    grid: Grid,
    instances: Sequence[InstanceData],
    metas: Sequence[dict],
    ignored: Sequence[InstanceData | None] | None,
    predictions: Predictions | None = None,
) -> Targets:
    """Match the batch: at once, or image by image where MMDetection's interfaces need it."""
    if not ignored:
        ignored = [None] * len(instances)
    truth = collate_ground_truth(head, grid, instances, metas, ignored)
    if falls_back(head, 'Matching a batch at once', _batch_obstacles(head)):
        matching = match_each_image(head, grid, truth, instances, ignored, predictions)
    else:
        matching = _match_batch(head, grid, truth, predictions)

    quality = matching.quality if head.soft_target == 'iou' else None
    iou = None
    if head.ignore_background_above is not None:
        # The IoUs are computed afresh, as adaptive matching has them only for its candidates.
        sparse = not takes_gpu_path(matching.state.device)
        iou = match(grid.anchors, truth.boxes, Rules(), sparse=sparse).iou
    return Targets(
        anchors=grid.anchors.boxes,
        levels=grid.levels,
        anchors_per_image=len(grid.anchors),
        state=matching.state,
        row=matching.row,
        table=_with_no_box_row(matching.table, head.num_classes),
        local_normaliser=_local_normaliser(head, matching.state, quality),
        iou=iou,
        labelled=truth.labelled,
        quality=quality,
    )


@torch.no_grad()
def predictions_for_assigner(
    head: Head, logits: Sequence[Tensor], deltas: Sequence[Tensor], grid: Grid
) -> Predictions | None:
    """Every anchor's scores and box, if the assigner reads them."""
    if not reads_predictions(head.assigner):
        return None
    logit_rows = widen(rows_by_image(logits, head.cls_out_channels))
    scores = logit_rows.sigmoid() if head.use_sigmoid_cls else logit_rows.softmax(dim=2)
    delta_rows = widen(rows_by_image(deltas, 4))
    anchors = grid.anchors.boxes.repeat(len(delta_rows), 1)
    boxes = decode_boxes(head.bbox_coder, anchors, delta_rows.flatten(0, 1))
    return Predictions(scores, boxes.view_as(delta_rows))


def _batch_obstacles(head: Head) -> Iterator[str]:
    """The reasons why each image must go through the assigner's `assign` and the sampler."""
    if not isinstance(head.assigner, IgnoreStateAssigner):
        yield f'the assigner is {type(head.assigner).__name__}'
        return
    yield from overrides(head.assigner, 'assign')
    yield from head.assigner.full_iou_matrix_reasons()
    if head.assigner.perm_repeat_gt_cfg is not None:
        yield 'perm_repeat_gt_cfg is set'
    yield from overrides(head.sampler, 'sample')
    if not isinstance(head.sampler, PseudoSampler):
        yield f'the sampler is {type(head.sampler).__name__}'


def _match_batch(
    head: Head, grid: Grid, truth: GroundTruth, predictions: Predictions | None
) -> Matching:
    """Match all images at once with the head's `IgnoreStateAssigner`. A GPU is never waited for."""
    matches = head.assigner.match(
        grid.anchors,
        truth.boxes,
        truth.regions,
        excluded=truth.off_image,
        counts=grid.counts,
        predictions=predictions,
        labels=truth.labels,
    )
    batch_size, most_boxes = truth.labels.shape
    # The table holds each image's padded boxes in turn, and its rows are counted from 1.
    rows_per_image = max(1, most_boxes)  # `arange` refuses a step of 0.
    past_last_row = 1 + batch_size * rows_per_image
    first_rows = torch.arange(1, past_last_row, rows_per_image, device=matches.box.device)
    row = first_rows[:, None] + matches.box  # (B, N)
    is_object = matches.state == AnchorState.OBJECT
    row.mul_(is_object)  # Every other anchor gets row 0, which means "no box".

    scores = None if truth.scores is None else truth.scores.flatten()
    table = BoxTable(truth.boxes.boxes.flatten(0, 1), truth.labels.flatten(), scores)
    return Matching(matches.state, row, table, matches.quality)


def _with_no_box_row(table: BoxTable, classes: int) -> BoxTable:
    """The table with a new row 0, for the anchors that hold no object."""
    stand_in_box = constant(_STAND_IN_BOX, table.boxes)
    boxes = torch.cat([stand_in_box[None], table.boxes])
    background_label = table.labels.new_full((1,), classes)
    labels = torch.cat([background_label, table.labels])
    if table.scores is None:
        return BoxTable(boxes, labels, None)
    zero_score = constant((0.0,), table.scores)
    scores = torch.cat([zero_score, table.scores])
    return BoxTable(boxes, labels, scores)


def _local_normaliser(head: Head, state: Tensor, quality: Tensor | None) -> Tensor:
    draws_fixed_number = getattr(head.sampler, 'num', None) is not None
    if draws_fixed_number:  # MMDetection then counts every sampled anchor, background too.
        return (state != AnchorState.IGNORE).sum()
    if quality is not None:
        return quality.sum()
    return (state == AnchorState.OBJECT).sum()
