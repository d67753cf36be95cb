"""The class loss of each pyramid level, and the soft targets that it is given.

`CutoffFocalLoss` reads a convolution's output directly, with no copy. Any other loss is called on
each level's (anchors, classes) rows, as in MMDetection.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from retina_plugin.models.fast.fallback import falls_back, hooks_and_overrides
from retina_plugin.models.fast.subnets import is_small_batch
from retina_plugin.models.loss import CutoffFocalLoss, quality_by_default
from retina_plugin.models.targets.anchor_targets import Targets
from retina_plugin.models.targets.box_losses import EPS
from retina_plugin.models.targets.other_losses import loss_on_rows
from retina_plugin.models.targets.protocol import Head
from retina_plugin.ops.class_targets import ClassTargets
from retina_plugin.ops.fast.focal_sum import focal_loss_map_sum
from retina_plugin.ops.fast.paths import takes_gpu_path
from retina_plugin.ops.layout import Levels, anchor_counts, join_levels
from retina_plugin.ops.matching import AnchorState


def class_targets(head: Head, targets: Targets, ious: Tensor | None) -> ClassTargets:
    """What the class loss asks of the (B, N) anchors. An ignored one has a weight of 0."""
    weights = (targets.state != AnchorState.IGNORE).float()
    object_weight = head.train_cfg.get('pos_weight', -1)  # MMDetection's -1 means no extra weight.
    if object_weight > 0:
        weights.masked_fill_(targets.is_object, object_weight)
    level_of_anchor = targets.levels.of_anchor.expand_as(weights)  # (N,) to (B, N)
    levels = Levels(level_of_anchor, targets.levels.num_levels)
    hard_targets = ClassTargets(targets.labels, weights, labelled=targets.labelled, levels=levels)
    return with_soft_targets(head, hard_targets, targets.box_scores, ious)


def with_soft_targets(
    head: Head, targets: ClassTargets, box_scores: Tensor | None, ious: Tensor | None
) -> ClassTargets:
    """The targets y, made soft by whichever of box scores, IoUs and label smoothing s are in use.

    y = box score * IoU * (1 - s) + s / 2    for an object anchor's class
    y = s / 2                                for everything else
    """
    smoothing = head.label_smoothing
    if box_scores is None and ious is None and not smoothing:
        return targets
    scores = torch.ones_like(targets.weights) if ious is None else ious
    if box_scores is not None:
        scores = scores * box_scores
    if smoothing:
        scores = scores * (1 - smoothing) + smoothing / 2
    return replace(targets, scores=scores, background=smoothing / 2)


def class_loss_obstacles(head: Head) -> Iterator[str]:
    """The reasons why `loss_cls` must be called on each level's rows."""
    loss = head.loss_cls
    if not isinstance(loss, CutoffFocalLoss):
        yield f'loss_cls is {type(loss).__name__}'
    elif not loss.one_pass or loss.reduction != 'mean' or loss.activated:
        yield "loss_cls has one_pass=False, activated=True or a reduction other than 'mean'"
    yield from hooks_and_overrides(loss)


def class_losses(
    head: Head, logits: Sequence[Tensor], targets: ClassTargets, normaliser: Tensor
) -> list[Tensor]:
    """The class loss of each level.

    Args:
        logits: A (B, A * classes, H, W) map for each level. On a GPU, `CutoffFocalLoss` also takes
            a list of one map that holds all levels.
    """
    if _takes_levels_at_once(head, logits):
        by_level = _loss_on_map(head, join_levels(logits), targets, normaliser)
        return list(by_level)
    counts = anchor_counts(logits, head.cls_out_channels)
    bounds = pairwise(accumulate(counts, initial=0))
    losses = []
    for level_logits, (start, stop) in zip(logits, bounds):
        level_targets = _of_one_level(targets, slice(start, stop))
        losses.append(level_class_loss(head, level_logits, level_targets, normaliser))
    return losses


def level_class_loss(
    head: Head, logits: Tensor, targets: ClassTargets, normaliser: Tensor
) -> Tensor:
    """The head's `loss_cls` on one level's map."""
    if not falls_back(head, 'The one-pass class loss', class_loss_obstacles(head)):
        return _loss_on_map(head, logits, targets, normaliser)
    with _quality_weighting_if_soft(head, targets):
        return loss_on_rows(head, logits, targets, avg_factor=normaliser)


def class_loss_by_anchor(
    head: Head, logits: Sequence[Tensor], targets: ClassTargets, image: int
) -> Tensor:
    """The (N,) class losses of one image of the batch, with every anchor weighted by 1."""
    one_image = slice(image, image + 1)
    image_logits = join_levels([level[one_image] for level in logits])
    image_targets = targets.rearranged(lambda values: values[one_image])
    weights = torch.ones_like(image_targets.weights)
    labelled = None if targets.labelled is None else targets.labelled[one_image]
    image_targets = replace(image_targets, weights=weights, labelled=labelled)
    with _quality_weighting_if_soft(head, targets):
        losses = loss_on_rows(head, image_logits, image_targets, reduction_override='none')
    by_class = losses.view(weights.numel(), -1)  # (N, classes), or (N, 1) if the loss sums them.
    return by_class.sum(dim=1)


def _takes_levels_at_once(head: Head, logits: Sequence[Tensor]) -> bool:
    """Whether to join the levels into one map, which saves kernel launches but copies logits."""
    if not takes_gpu_path(logits[0].device) or any(class_loss_obstacles(head)):
        return False
    is_joined_already = len(logits) == 1
    return is_joined_already or is_small_batch(head, logits)


def _quality_weighting_if_soft(head: Head, targets: ClassTargets) -> AbstractContextManager[None]:
    """A context in which soft targets are weighted by |y - p|^gamma, as in quality focal loss.

    The head's soft targets are scores to be learned, so the loss must be least where p = y.
    """
    if targets.scores is None:
        return nullcontext()
    return quality_by_default(head.loss_cls)


def _of_one_level(targets: ClassTargets, anchors: slice) -> ClassTargets:
    without_levels = replace(targets, levels=None)
    return without_levels.rearranged(lambda values: values[:, anchors])


def _loss_on_map(head: Head, logits: Tensor, targets: ClassTargets, normaliser: Tensor) -> Tensor:
    loss = head.loss_cls
    with _quality_weighting_if_soft(head, targets):
        focal = loss.settings(head.num_classes)
    total = focal_loss_map_sum(logits, targets, focal)
    scale = loss.loss_weight / (normaliser + EPS)
    return total * scale
