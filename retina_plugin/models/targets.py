"""From a batch's boxes to what each anchor should predict."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from mmdet.models.task_modules import PseudoSampler
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from retina_plugin.models.anchor_cache import Grid
from retina_plugin.models.assigner import IgnoreStateAssigner
from retina_plugin.models.guards import require
from retina_plugin.models.protocol import Head
from retina_plugin.ops.constants import constant
from retina_plugin.ops.matching import AnchorState, Matches, Rules, match


@dataclass(frozen=True)
class Targets:
    """The matching of B images' N anchors to the batch's M boxes."""

    anchors: Tensor  # (N, 4)
    state: Tensor  # (B, N) AnchorState
    box: Tensor  # (B, N) rows of the three tables below. Row 0 stands for "no box".
    boxes: Tensor  # (1 + M, 4)
    labels: Tensor  # (1 + M,)
    scores: Tensor | None  # (1 + M,), where the data gives scores.
    count: Tensor  # What the losses are divided by, before ranks are pooled.
    iou: Tensor | None = None  # (B, N) with the nearest box, kept only where it is needed.
    labelled: Tensor | None = None  # (B, classes) bool, if some image does not label them all.

    @property
    def is_object(self) -> Tensor:
        """(B, N) bool."""
        return self.state == AnchorState.OBJECT

    def by_level(self, counts: list[int]) -> list['Targets']:
        """The same targets, cut into the pyramid's levels."""
        parts = self.anchors.split(counts), self.state.split(counts, 1), self.box.split(counts, 1)
        return [replace(self, anchors=a, state=s, box=b, iou=None) for a, s, b in zip(*parts)]


def build_targets(
    head: Head,
    grid: Grid,
    instances: Sequence[InstanceData],
    metas: Sequence[dict],
    ignored: Sequence[InstanceData | None] | None,
) -> Targets:
    """Match each image with the head's assigner and sampler."""
    classes, device = head.num_classes, grid.anchors.boxes.device
    labels = torch.cat([each.labels for each in instances]).long()
    require(
        (labels >= 0) & (labels < classes),
        f'A label is outside 0 to {classes - 1}. Set num_classes to the number in the data.',
    )
    takes_all = type(head.sampler) is PseudoSampler
    direct = takes_all and type(head.assigner).assign is IgnoreStateAssigner.assign
    border = head.train_cfg.get('allowed_border', -1)

    states, rows, first_row = [], [], 1
    for each, meta, regions in zip(instances, metas, ignored or [None] * len(instances)):
        padding = head.anchor_cache.padding(grid, meta, head.padding, border)
        if direct:
            state, box, _ = head.assigner.match(grid.anchors, each, regions, padding, grid.counts)
        else:
            state, box, _ = _assign_and_sample(head, grid, each, regions, padding)
        states.append(state)
        rows.append((box + first_row) * (state == AnchorState.OBJECT))
        first_row += len(each.labels)
    state = torch.stack(states)

    scores = None
    if any('scores' in each for each in instances):
        given = [each.get('scores', torch.ones_like(each.labels)).float() for each in instances]
        scores = F.pad(torch.cat(given), (1, 0))
        require((scores >= 0) & (scores <= 1), "A box's score is outside [0, 1].")
    # A sampler that draws a fixed number of anchors is normalised by all that it drew.
    counts_background = not takes_all and getattr(head.sampler, 'num', None) is not None
    boxes = [get_box_tensor(each.bboxes).reshape(-1, 4).float() for each in instances]
    iou = None
    if head.ignore_background_above is not None:  # An adaptive assigner's covers too few anchors.
        plain = (match(grid.anchors, each, Rules(), sparse=device.type == 'cpu') for each in boxes)
        iou = torch.stack([each.iou for each in plain])
    return Targets(
        anchors=grid.anchors.boxes,
        state=state,
        box=torch.stack(rows),
        boxes=torch.cat([torch.arange(4.0, device=device)[None], *boxes]),
        labels=F.pad(labels, (1, 0), value=classes),
        scores=scores,
        count=(state != AnchorState.IGNORE if counts_background else state > 0).sum(),
        iou=iou,
        labelled=_labelled(metas, classes, grid.anchors.boxes),
    )


def _labelled(metas: Sequence[dict], classes: int, like: Tensor) -> Tensor | None:
    unlabelled = [frozenset(meta.get('unlabelled_classes', ())) for meta in metas]
    if not any(unlabelled):
        return None
    rows = (tuple(float(label not in some) for label in range(classes)) for some in unlabelled)
    return torch.stack([constant(row, like) for row in rows]).bool()


def _assign_and_sample(
    head: Head, grid: Grid, instances: InstanceData, regions: InstanceData | None, padding: Tensor
) -> Matches:
    """Matching by way of MMDetection's interfaces, for any assigner and sampler."""
    inside = (~padding).nonzero()[:, 0]
    priors = InstanceData(priors=grid.anchors.boxes[inside])
    extra = {}
    if 'num_level_priors' in inspect.signature(head.assigner.assign).parameters:
        extra['num_level_priors'] = [int(level.sum()) for level in (~padding).split(grid.counts)]
    assigned = head.assigner.assign(
        priors, gt_instances=instances, gt_instances_ignore=regions, **extra
    )
    sampled = head.sampler.sample(assigned, priors, instances)
    state = torch.full_like(padding, AnchorState.IGNORE, dtype=torch.int8)
    state[inside[sampled.neg_inds]] = AnchorState.BACKGROUND
    state[inside[sampled.pos_inds]] = AnchorState.OBJECT
    box = torch.zeros_like(padding, dtype=torch.long)
    box[inside[sampled.pos_inds]] = sampled.pos_assigned_gt_inds
    iou = torch.zeros_like(padding, dtype=torch.float32)
    if assigned.max_overlaps is not None:
        iou[inside] = assigned.max_overlaps.float()
    return Matches(state, box, iou)
