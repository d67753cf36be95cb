"""Matching a batch with the head's assigner and sampler."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from mmdet.models.task_modules import AssignResult, PseudoSampler
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from retina_plugin.models.assigner import IgnoreStateAssigner
from retina_plugin.models.fast.fallback import overrides, remembered, steps_aside
from retina_plugin.models.fast.guards import require
from retina_plugin.models.targets.anchor_cache import Grid
from retina_plugin.models.targets.protocol import Head
from retina_plugin.models.targets.truth import Truth, truth_of
from retina_plugin.ops.extra.aligned import Predictions
from retina_plugin.ops.fast.canvas import Canvas
from retina_plugin.ops.fast.constants import constant
from retina_plugin.ops.fast.paths import takes_gpu_path
from retina_plugin.ops.focal import Levels
from retina_plugin.ops.matching import AnchorState, Rules, match

remembered(PseudoSampler)


@dataclass(frozen=True)
class Targets:
    """The matching of B images' N anchors to the batch's M boxes."""

    anchors: Tensor  # (N, 4)
    levels: Levels
    state: Tensor  # (B, N) AnchorState
    box: Tensor  # (B, N) rows of the three tables below. Row 0 stands for "no box".
    boxes: Tensor  # (1 + M, 4)
    labels: Tensor  # (1 + M,)
    scores: Tensor | None  # (1 + M,), where the data gives scores.
    count: Tensor  # What the losses are divided by, before ranks are pooled.
    iou: Tensor | None  # (B, N) with the nearest box, kept only where it is needed.
    labelled: Tensor | None  # (B, classes) bool, if some image does not label them all.
    quality: Tensor | None  # (B, N): the soft target and the box loss's weight, if matching says.

    @cached_property
    def is_object(self) -> Tensor:
        """(B, N) bool."""
        return self.state == AnchorState.OBJECT

    def by_level(self, counts: list[int]) -> list['Targets']:
        """The same targets, cut into runs of that many anchors."""
        parts = self.anchors.split(counts), self.state.split(counts, 1), self.box.split(counts, 1)
        qualities = [None] * len(counts) if self.quality is None else self.quality.split(counts, 1)
        levels = (Levels(some, self.levels.number) for some in self.levels.of_anchor.split(counts))
        return [
            replace(self, anchors=some, state=state, box=box, levels=level, iou=None, quality=fit)
            for some, state, box, level, fit in zip(*parts, levels, qualities)
        ]

    def on(self, canvas: Canvas) -> 'Targets':
        """The same targets in the order of a canvas, whose gaps are ignored."""
        order, gaps = canvas.anchor, canvas.in_gap
        return replace(
            self,
            anchors=self.anchors[order],
            levels=Levels(self.levels.of_anchor[order], self.levels.number),
            state=self.state[:, order].masked_fill_(gaps, AnchorState.IGNORE),
            box=self.box[:, order].masked_fill_(gaps, 0),
            iou=None if self.iou is None else self.iou[:, order],
            quality=None if self.quality is None else self.quality[:, order] * ~gaps,
        )


def one_by_one(head: Head) -> Iterator[str]:
    """Whatever needs each image to go through `assign` and `sample`, in words."""
    if not isinstance(head.assigner, IgnoreStateAssigner):
        yield f'the assigner is {type(head.assigner).__name__}'
        return
    yield from overrides(head.assigner, 'assign')
    yield from head.assigner.matrix_users()
    if head.assigner.perm_repeat_gt_cfg is not None:
        yield 'perm_repeat_gt_cfg is set'
    yield from overrides(head.sampler, 'sample')
    if not isinstance(head.sampler, PseudoSampler):
        yield f'the sampler is {type(head.sampler).__name__}'


def build_targets(
    head: Head,
    grid: Grid,
    instances: Sequence[InstanceData],
    metas: Sequence[dict],
    ignored: Sequence[InstanceData | None] | None,
    predictions: Predictions | None = None,
) -> Targets:
    """Match the batch: at once, or image by image where MMDetection's interfaces need it."""
    truth = truth_of(head, grid, instances, metas, ignored)
    if not steps_aside(head, 'Matching a batch at once', one_by_one(head)):
        return match_batch(head, grid, truth, predictions)
    _require_sound(truth, head.num_classes)
    state = torch.full_like(truth.padding, AnchorState.IGNORE, dtype=torch.int8)
    box = torch.zeros_like(state, dtype=torch.long)
    quality = None if predictions is None else torch.zeros_like(state, dtype=torch.float32)
    boxes, labels, scores, first = [], [], [], 1
    for image, (each, regions) in enumerate(zip(instances, ignored or [None] * len(instances))):
        inside = (~truth.padding[image]).nonzero()[:, 0]
        priors = InstanceData(priors=grid.anchors.boxes[inside])
        if predictions is not None:
            priors.scores, priors.bboxes = (values[image, inside] for values in predictions)
        counts = [int(level.sum()) for level in (~truth.padding[image]).split(grid.counts)]
        assigned = _assign(head, priors, counts, each, regions)
        sampled = head.sampler.sample(assigned, priors, each)
        objects = inside[sampled.pos_inds]
        if quality is not None:
            given = assigned.get_extra_property('quality')  # An override may have left it out.
            quality[image, objects] = (assigned.max_overlaps if given is None else given)[
                sampled.pos_inds
            ]
        state[image, inside[sampled.neg_inds]] = AnchorState.BACKGROUND
        state[image, objects] = AnchorState.OBJECT
        # A row for each object anchor, as an assigner may give it any label.
        box[image, objects] = torch.arange(first, first + len(objects), device=box.device)
        first += len(objects)
        boxes.append(get_box_tensor(sampled.pos_gt_bboxes).reshape(-1, 4).float())
        labels.append(sampled.pos_gt_labels.long())
        if truth.scores is not None:
            scores.append(truth.scores[image, sampled.pos_assigned_gt_inds])
    targets = _targets(head, grid, truth, state, box, quality, boxes, labels, scores)
    # A sampler that draws a fixed number of anchors is normalised by all that it drew.
    draws = getattr(head.sampler, 'num', None) is not None
    return replace(targets, count=(state != AnchorState.IGNORE).sum()) if draws else targets


def match_batch(
    head: Head, grid: Grid, truth: Truth, predictions: Predictions | None = None
) -> Targets:
    """Match with the head's `IgnoreStateAssigner`. On a GPU, nothing here depends on a value."""
    _require_sound(truth, head.num_classes)
    given = grid.anchors, truth.boxes, truth.regions, truth.padding, grid.counts
    state, box, _, quality = head.assigner.match(*given, predictions, truth.labels)
    images, most = truth.labels.shape
    step = max(1, most)
    first = torch.arange(1, 1 + images * step, step, device=box.device)
    box = (box + first[:, None]).mul_(state == AnchorState.OBJECT)
    scores = [] if truth.scores is None else [truth.scores.flatten()]
    tables = [truth.boxes.boxes.flatten(0, 1)], [truth.labels.flatten()], scores
    return _targets(head, grid, truth, state, box, quality, *tables)


def _require_sound(truth: Truth, classes: int) -> None:
    require(
        truth.labels.clamp(0, classes - 1) == truth.labels,
        f'A label is outside 0 to {classes - 1}. Set num_classes to the number in the data.',
    )
    if truth.scores is not None:
        require(truth.scores.clamp(0, 1) == truth.scores, "A box's score is outside [0, 1].")


def _targets(
    head: Head,
    grid: Grid,
    truth: Truth,
    state: Tensor,
    box: Tensor,
    quality: Tensor | None,
    boxes: list[Tensor],
    labels: list[Tensor],
    scores: list[Tensor],
) -> Targets:
    """`Targets`, from the pieces of its tables."""
    anchors, iou = grid.anchors.boxes, None
    quality = quality if head.soft_target == 'iou' else None
    if head.ignore_background_above is not None:  # An adaptive assigner's covers too few anchors.
        sparse = not takes_gpu_path(anchors.device)
        iou = match(grid.anchors, truth.boxes, Rules(), sparse=sparse).iou
    return Targets(
        anchors=anchors,
        levels=grid.levels,
        state=state,
        box=box,
        boxes=torch.cat([constant((0.0, 1.0, 2.0, 3.0), boxes[0])[None], *boxes]),
        labels=torch.cat([box.new_full((1,), head.num_classes), *labels]),
        scores=torch.cat([constant((0.0,), boxes[0]), *scores]) if scores else None,
        count=(box > 0 if quality is None else quality).sum(),
        iou=iou,
        labelled=truth.labelled,
        quality=quality,
    )


def _assign(
    head: Head,
    priors: InstanceData,
    counts: list[int],
    instances: InstanceData,
    regions: InstanceData | None,
) -> AssignResult:
    """Match one image's anchors, `counts` to a level, with any assigner."""
    if 'num_level_priors' in inspect.signature(head.assigner.assign).parameters:
        return head.assigner.assign(
            priors, gt_instances=instances, gt_instances_ignore=regions, num_level_priors=counts
        )
    return head.assigner.assign(priors, with_counts(instances, counts), regions)


def with_counts(instances: InstanceData, counts: list[int]) -> InstanceData:
    """A copy that brings each level's number of anchors through code that passes only boxes on."""
    return instances.new(metainfo={'num_level_priors': counts})
