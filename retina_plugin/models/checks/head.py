"""What `PriorRetinaHead` asks of its settings."""

from mmdet.models.losses import GHMC, QualityFocalLoss

from retina_plugin.errors import UserError
from retina_plugin.models.fast.detection import has_plain_sigmoid
from retina_plugin.models.prior import FROM_DATA
from retina_plugin.models.targets.protocol import Head

_SOFT_TARGETS = (None, 'iou', 'anchor_iou')
_PADDING_RULES = ('pad_shape', 'center')


def check_settings(head: Head) -> None:
    """Raise a UserError for a setting that is out of range, or can't go with another."""
    if head.prior_prob != FROM_DATA:
        head.prior_bias()  # Raises a UserError for a bad `prior_prob`.
    _check_missing_labels(head)
    _check_soft_targets(head)
    if head.miner and isinstance(head.loss_cls, GHMC):
        raise UserError(
            f'train_cfg.miner cannot rank anchors by {type(head.loss_cls).__name__}, whose loss '
            'for one anchor depends on all the others. Remove one of them.'
        )
    if head.padding not in _PADDING_RULES:
        raise UserError(f'padding is {head.padding!r}, not one of {_PADDING_RULES}.')
    if head.voting and not has_plain_sigmoid(head):
        raise UserError('voting needs a plain sigmoid for each class. Set voting=False.')
    if head.bbox_coder.encode_size != 4:
        raise UserError('PriorRetinaHead needs a bbox_coder with four values a box.')


def _check_missing_labels(head: Head) -> None:
    threshold = head.ignore_background_above
    if threshold is None:
        return
    # A prior that is still to be counted is checked when it is set.
    fresh_score = 0 if head.prior_prob == FROM_DATA else head.prior_bias().sigmoid().max()
    is_in_range = fresh_score < threshold < 1
    if not head.use_sigmoid_cls or not is_in_range:
        raise UserError(
            f'ignore_background_above is {threshold}. It needs a loss with use_sigmoid=True, and '
            'must be under 1 and over the prior_prob that a fresh head scores.'
        )
    if head.miner:
        raise UserError('ignore_background_above would ignore what the miner picks.')


def _check_soft_targets(head: Head) -> None:
    if head.soft_target not in _SOFT_TARGETS:
        raise UserError(f'soft_target is {head.soft_target!r}, not one of {_SOFT_TARGETS}.')
    if not 0 <= head.label_smoothing < 1:
        raise UserError(f'label_smoothing must be in [0, 1), not {head.label_smoothing}.')
    if (head.soft_target or head.label_smoothing) and not head.use_sigmoid_cls:
        raise UserError('soft_target and label_smoothing need a loss with use_sigmoid=True.')
    if head.label_smoothing and isinstance(head.loss_cls, QualityFocalLoss):
        raise UserError('QualityFocalLoss fixes background at 0: remove label_smoothing.')
