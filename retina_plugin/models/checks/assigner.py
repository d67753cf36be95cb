"""What `IgnoreStateAssigner` asks of its settings."""

from typing import Any

from retina_plugin.errors import UserError

_TOPK_KEYS = ('aligned_topk', 'adaptive_topk')


def check_settings(assigner: Any) -> None:
    """Raise a UserError for a setting that is out of range, or can't go with an override."""
    for key in _TOPK_KEYS:
        topk = getattr(assigner, key)
        is_positive_integer = isinstance(topk, int) and topk > 0
        if topk is not None and not is_positive_integer:
            raise UserError(f'{key} must be 1 or more, or None, not {topk!r}.')
    if not _thresholds_are_in_order(assigner):
        raise UserError(
            'The assigner needs 0 <= neg_iou_thr <= pos_iou_thr <= 1, but has '
            f'neg_iou_thr={assigner.neg_iou_thr!r} and pos_iou_thr={assigner.pos_iou_thr!r}.'
        )
    refuse_topk_with_matrix(assigner)


def refuse_topk_with_matrix(assigner: Any) -> None:
    """Raise a UserError if a `topk` is set, and other code expects the matrix of overlaps."""
    keys = [key for key in _TOPK_KEYS if getattr(assigner, key) is not None]
    reasons = list(assigner.full_iou_matrix_reasons())
    if keys and reasons:
        raise UserError(
            f'{keys[0]} does not match by a matrix of overlaps, but {reasons[0]}. '
            f'Set {keys[0]}=None, or override `assign`.'
        )


def _thresholds_are_in_order(assigner: Any) -> bool:
    try:
        low, high = assigner.rules.background_iou
        return 0 <= low <= high <= assigner.pos_iou_thr <= 1
    except (TypeError, ValueError):  # A threshold is not a number, or the range is not a pair.
        return False
