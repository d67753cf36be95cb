"""Class targets as one label for each anchor, and the summed focal loss on them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from retina_plugin.ops.focal import Focal, focal_loss
from retina_plugin.ops.layout import Levels


@dataclass(frozen=True)
class ClassTargets:
    """The class targets of some anchors. `labels`, `weights` and `scores` have the same shape.

    Attributes:
        labels: Each anchor's class, or the number of classes if it holds no object.
        weights: What each anchor's loss is multiplied by. An ignored anchor has 0.
        scores: Each anchor's target at its label, or None for 1.
        background: The target of every other class.
        labelled: (images, classes) bool: the classes that each image labels. Any other class adds
            no loss on that image, except on anchors that hold an object. The first axis of `labels`
            runs through the images in order, with the same number of rows for each.
        levels: Each anchor's pyramid level, if the loss is to be summed for each level.
    """

    labels: Tensor
    weights: Tensor
    scores: Tensor | None = None
    background: float = 0.0
    labelled: Tensor | None = None
    levels: Levels | None = None

    def rearranged(self, arrange: Callable[[Tensor], Tensor]) -> 'ClassTargets':
        """A copy in which `arrange` has reshaped or indexed each per-anchor tensor."""
        scores = None if self.scores is None else arrange(self.scores)
        levels = None if self.levels is None else self.levels.rearranged(arrange)
        labels = arrange(self.labels)
        weights = arrange(self.weights)
        return replace(self, labels=labels, weights=weights, scores=scores, levels=levels)

    def dense(self, classes: int) -> Tensor:
        """The (..., classes) target of each anchor and class."""
        return dense_targets(self.labels, classes, self.scores, self.background)

    def loss_mask(self, classes: int) -> Tensor:
        """True where the image labels the class, or the anchor holds an object.

        For (rows, anchors) targets, the mask is (rows, anchors, classes).
        """
        assert self.labelled is not None
        rows_per_image = len(self.labels) // len(self.labelled)
        is_labelled = self.labelled.repeat_interleave(rows_per_image, dim=0)
        is_object = self.labels != classes
        return is_labelled[:, None, :] | is_object[:, :, None]


def dense_targets(
    labels: Tensor, classes: int, scores: Tensor | None = None, background: float = 0.0
) -> Tensor:
    """(..., classes) targets: `scores` (or 1) at each label, and `background` elsewhere.

    A label equal to `classes` marks a background anchor.
    """
    class_indices = torch.arange(classes, device=labels.device)
    at_label = labels[..., None] == class_indices  # (..., 1) against (classes,)
    object_target = 1.0 if scores is None else scores[..., None]
    return torch.where(at_label, object_target, background)


def reference_sum(logits: Tensor, targets: ClassTargets, focal: Focal) -> Tensor:
    """The weighted focal loss, summed over anchors and classes: a scalar, or one for each level.

    Args:
        logits: Either rows viewed as (anchors, classes, 1), or an NCHW map viewed as
            (B * A, classes, H * W), so that neither has to be copied. The first axis is called
            `outer`, and the last `inner`.
        targets: For (outer, inner) anchors.
    """
    classes = logits.shape[1]
    classes_last = logits.transpose(1, 2)  # (outer, inner, classes)
    loss = focal_loss(classes_last, targets.dense(classes), focal)
    loss = loss * targets.weights[..., None]
    if targets.labelled is not None:
        loss = loss * targets.loss_mask(classes)
    if targets.levels is None:
        return loss.sum()
    return targets.levels.totals(loss.sum(dim=2))


def differentiable_gradient(
    logits: Tensor, targets: ClassTargets, focal: Focal, grad_output: Tensor
) -> Tensor:
    """The gradient of `reference_sum`, in a form that can be differentiated again.

    The fast versions compute their gradients by hand, and those have no autograd graph.
    """
    total = reference_sum(logits, targets, focal)
    return torch.autograd.grad(total, logits, grad_output.view_as(total), create_graph=True)[0]
