"""What `CutoffFocalLoss` asks of its settings and inputs."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from retina_plugin.errors import UserError
from retina_plugin.models.checks.tensors import require

_REDUCTIONS = ('none', 'mean', 'sum')


class _BadReduction(UserError, AssertionError):
    """MMDetection's losses raise an AssertionError for a bad reduction, so this is one too."""


def check_settings(loss: Any) -> None:
    """Raise a UserError for a setting that is out of range."""
    if not loss.use_sigmoid:
        raise UserError('CutoffFocalLoss has no softmax form: set use_sigmoid=True.')
    gammas = loss.gamma.flatten().tolist() if isinstance(loss.gamma, Tensor) else [loss.gamma]
    if not all(_is_non_negative_and_below(gamma, math.inf) for gamma in gammas):
        raise UserError(f'gamma must be a number from 0 up, not {loss.gamma!r}.')
    if not _is_non_negative_and_below(loss.cutoff, 1):
        raise UserError(f'cutoff must be from 0 to below 1, not {loss.cutoff!r}.')
    if loss.alpha is not None:
        alpha = loss.alpha.tolist() if isinstance(loss.alpha, Tensor) else loss.alpha
        _checked_alpha_values(alpha)
    checked_reduction(loss.reduction)


def checked_reduction(reduction: str) -> str:
    """The reduction, if it is one that exists."""
    if reduction not in _REDUCTIONS:
        raise _BadReduction(f'reduction must be one of {_REDUCTIONS}, not {reduction!r}.')
    return reduction


def checked_alpha(
    alpha: float | Sequence[float] | Tensor | None, classes: int
) -> tuple[float, ...] | Tensor | None:
    """`alpha` as one value, or one for each class."""
    if alpha is None:
        return None
    values = alpha.reshape(-1) if isinstance(alpha, Tensor) else _checked_alpha_values(alpha)
    if len(values) not in (1, classes):
        raise UserError(f'alpha has {len(values)} values, but there are {classes} classes.')
    return values


def checked_weight(weight: Tensor | None, pred: Tensor) -> Tensor | None:
    """`weight` in a shape that broadcasts against (N, C) predictions."""
    if weight is None or weight.shape == pred.shape:
        return weight
    row_shape = pred.shape[:-1]  # (N,)
    column_shape = (*row_shape, 1)  # (N, 1)
    if weight.shape in (row_shape, column_shape):
        return weight.reshape(column_shape)
    if weight.numel() == pred.numel():
        return weight.reshape(pred.shape)
    raise UserError(
        f'A weight of shape {tuple(weight.shape)} does not fit predictions of {tuple(pred.shape)}.'
    )


def check_target(target: Tensor | tuple[Tensor, Tensor], pred: Tensor) -> None:
    """Fail unless `target` is labels, dense targets, or labels with scores, all in range."""
    classes = pred.shape[-1]
    if isinstance(target, tuple | list):
        labels, _ = target
        _require_labels(labels, classes)
    elif target.shape == pred.shape:
        # A NaN passes: it comes from a diverged model, which the training loop reports.
        is_out_of_range = (target < 0) | (target > 1)
        require(~is_out_of_range, 'Dense targets must lie in [0, 1].')
    elif target.shape == pred.shape[:-1] and not target.is_floating_point():
        _require_labels(target, classes)
    else:
        raise UserError(
            f'For predictions of shape {tuple(pred.shape)}, target must have that shape or be '
            f'integer labels, one a row. It is {target.dtype} of shape {tuple(target.shape)}.'
        )


def _require_labels(labels: Tensor, classes: int) -> None:
    require(
        (labels >= 0) & (labels <= classes),
        f'Labels must be from 0 to {classes}, where {classes} is background.',
    )


def _is_non_negative_and_below(value: Any, limit: float) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < limit


def _checked_alpha_values(alpha: float | Sequence[float]) -> tuple[float, ...]:
    try:
        values = tuple(np.asarray(alpha, dtype=float).flatten().tolist())
    except (TypeError, ValueError):
        values = ()
    if not values or not all(0 <= value <= 1 for value in values):
        raise UserError(f'alpha must be in [0, 1], a list of such numbers, or None, not {alpha!r}.')
    return values
