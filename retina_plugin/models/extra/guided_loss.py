"""Sampling-Free's guided loss (Chen et al.), which stands in for balancing the anchors."""

from typing import Any

import torch


def scaled_to_box_loss(losses: dict[str, Any]) -> dict[str, Any]:
    """The losses, with `loss_cls` as large as `loss_bbox`. The scale has no gradient."""
    class_losses = torch.stack(losses['loss_cls'])
    box_losses = torch.stack(losses['loss_bbox'])
    scale = box_losses.detach().sum() / class_losses.detach().sum().clamp(min=1e-12)
    return {**losses, 'loss_cls': list(class_losses * scale)}
