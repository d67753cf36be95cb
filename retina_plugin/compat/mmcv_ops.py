"""Fault: mmcv-lite has no `mmcv._ext`, so `import mmdet.models` fails.

Where the compiled module is absent, a stand-in serves the few ops that one-stage detectors call,
under the signatures that mmcv's Python wrappers use.
"""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from retina_plugin.errors import UserError

NAME = 'mmcv._ext'
_NAIVE, _LINEAR = 0, 1  # mmcv's numbers for the soft-NMS methods; any other is Gaussian.


def _corners(boxes: Tensor, offset: int) -> Tensor:
    return torch.cat([boxes[:, :2], boxes[:, 2:] + offset], dim=1).float()


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """Indices of the boxes kept, best first."""
    return torchvision.ops.nms(_corners(boxes, offset), scores.float(), iou_threshold)


def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """Soft-NMS (Bodla et al., 2017). Fills `dets` with box and score, and returns the indices."""
    corners, scores = _corners(boxes, offset), scores.float()
    left = torch.arange(len(boxes))
    kept: list[int] = []
    while len(left):
        place = int(scores.argmax())
        best = int(left[place])
        dets[len(kept), :4], dets[len(kept), 4] = boxes[best], scores[place]
        kept.append(best)
        iou = torchvision.ops.box_iou(corners[best, None], corners[left])[0].nan_to_num()
        if method in (_NAIVE, _LINEAR):
            scores = scores * torch.where(iou < iou_threshold, 1, (1 - iou) * (method == _LINEAR))
        else:
            scores = scores * torch.exp(-iou * iou / sigma)
        stays = scores >= min_score
        stays[place] = False
        left, scores = left[stays], scores[stays]
    return torch.tensor(kept, dtype=torch.long)


def _focal(logits: Tensor, labels: Tensor, weight: Tensor, gamma: float, alpha: float) -> Tensor:
    is_object = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    wrong = torch.where(is_object, -logits, logits).float()
    loss = torch.exp(gamma * F.logsigmoid(wrong)) * F.softplus(wrong)
    loss = loss * torch.where(is_object, alpha, 1 - alpha)
    return loss * F.pad(weight, (0, 1), value=1)[labels, None] if weight.numel() else loss


def sigmoid_focal_loss_forward(
    logits: Tensor, labels: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    """What stock `FocalLoss` calls on CUDA."""
    output.copy_(_focal(logits, labels, weight, gamma, alpha))


def sigmoid_focal_loss_backward(
    logits: Tensor, labels: Tensor, weight: Tensor, grad: Tensor, gamma: float, alpha: float
) -> None:
    """The elementwise derivative of `sigmoid_focal_loss_forward`."""
    with torch.enable_grad():
        logits = logits.detach().requires_grad_()
        total = _focal(logits, labels, weight, gamma, alpha).sum()
    grad.copy_(torch.autograd.grad(total, logits)[0])


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith('__'):
            raise AttributeError(name)

        def missing(*args: Any, **kwargs: Any) -> NoReturn:
            raise UserError(
                f'The op {name} needs compiled mmcv, and only mmcv-lite is installed. Run '
                '`pip uninstall mmcv-lite`, then `pip install openmim && mim install "mmcv<2.2"`.'
            )

        return missing


def install() -> None:
    """Put the stand-in in place, unless the compiled module exists."""
    if NAME in sys.modules or importlib.util.find_spec(NAME):
        return
    module = _StandIn(NAME)
    module.__spec__ = importlib.machinery.ModuleSpec(NAME, None)
    for op in (nms, softnms, sigmoid_focal_loss_forward, sigmoid_focal_loss_backward):
        setattr(module, op.__name__, op)
    sys.modules[NAME] = module
