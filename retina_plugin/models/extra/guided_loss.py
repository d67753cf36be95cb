"""The guided loss of the Sampling-Free paper (Chen et al., 2019), an alternative to focal loss."""

from typing import Any

import torch


def scaled_to_box_loss(losses: dict[str, Any]) -> dict[str, Any]:
    """The losses, with `loss_cls` scaled to the size of `loss_bbox`. The scale has no gradient.

    A batch with no object anchor has a box loss of 0. So its class loss is scaled to 0 too, and it
    teaches nothing. That follows from the method's formula.
    """
    class_losses = torch.stack(losses['loss_cls'])
    box_losses = torch.stack(losses['loss_bbox'])
    box_total = box_losses.detach().sum()
    class_total = class_losses.detach().sum()
    scale = box_total / class_total.clamp(min=1e-12)
    return {**losses, 'loss_cls': list(class_losses * scale)}
