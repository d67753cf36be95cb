"""The head's slow path, through `RetinaHead`'s own methods from boxes to losses.

Those methods are listed in `STEPS`. The head takes this path when a subclass overrides one of them.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from mmdet.models.dense_heads import RetinaHead
from mmdet.models.losses import QualityFocalLoss, VarifocalLoss
from mmdet.models.task_modules import ATSSAssigner, PseudoSampler
from mmdet.models.task_modules.prior_generators import anchor_inside_flags
from mmdet.models.utils import unpack_gt_instances
from mmdet.structures import SampleList
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from retina_plugin.errors import UserError
from retina_plugin.models.assigner import reads_predictions
from retina_plugin.models.fast.fallback import overrides, overrides_in_bases
from retina_plugin.models.fast.stock_scores import AnchorScores
from retina_plugin.models.targets.box_losses import BoxRows
from retina_plugin.models.targets.class_losses import level_class_loss, with_soft_targets
from retina_plugin.models.targets.per_image import with_level_counts
from retina_plugin.ops.class_targets import ClassTargets
from retina_plugin.ops.fast.constants import widen
from retina_plugin.ops.layout import as_rows

STEPS = (
    'get_anchors',
    'get_targets',
    '_get_targets_single',
    'loss_by_feat_single',
    'get_positive_infos',
)
_SAMPLING_RESULT = 6  # The index of the sampler's result in what `_get_targets_single` returns.
# Indices in what `get_targets` returns.
_LABELS = 0
_AVG_FACTOR = 4


@dataclass
class Trace:
    """Which of our methods ran while the latest loss was computed.

    An override that does not call `super()` skips our method, whose settings are then not applied.
    """

    reached_loss_by_feat: bool = False
    made_soft_targets: bool = False
    scores: AnchorScores = field(default_factory=AnchorScores)


class StockSteps(RetinaHead):
    """A base of `PriorRetinaHead`. It applies the head's settings within `RetinaHead`'s methods.

    It raises a UserError for a setting that those methods can't apply.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.trace = Trace()

    def stock_loss(self, x: Sequence[Tensor], samples: SampleList) -> dict[str, Any]:
        """Stock's `loss`. Raises UserError if a new `loss_by_feat` drops one of our settings."""
        self.trace = Trace()
        losses = super().loss(x, samples)
        if self.trace.reached_loss_by_feat:
            return losses
        instances, _, metas = unpack_gt_instances(samples)
        dropped = list(self._unsupported_settings())
        dropped.extend(_unsupported_data(metas))
        dropped.extend(self._dropped_soft_targets(instances))
        if self.guided_loss:
            dropped.append('guided_loss')
        suspects = overrides(self, 'loss_by_feat', 'loss')
        _refuse_settings_if_overridden(dropped, suspects, skipped_super=True)
        return losses

    def stock_loss_by_feat(
        self,
        logits: Sequence[Tensor],
        deltas: Sequence[Tensor],
        instances: Sequence[InstanceData],
        metas: Sequence[dict],
        ignored: Sequence[InstanceData | None] | None,
    ) -> dict[str, Any]:
        """Stock's `loss_by_feat`. Raises UserError where it would drop one of our settings."""
        _refuse_settings_if_overridden(_unsupported_data(metas), self.overridden_steps())
        self.check_settings_work_with_overrides()
        self.trace = Trace(reached_loss_by_feat=True)
        losses = super().loss_by_feat(logits, deltas, instances, metas, ignored)

        dropped = list(self._dropped_soft_targets(instances))
        if dropped:
            self._refuse_dropped_targets(dropped)
        return losses

    def _refuse_dropped_targets(self, dropped: list[str]) -> None:
        """Raise a UserError that blames the override most likely to have dropped these settings."""
        suspects = ['_get_targets_single', 'get_targets']  # These record the boxes' scores.
        if not self.trace.made_soft_targets:
            suspects.insert(0, 'loss_by_feat_single')
        overridden_suspects = list(overrides(self, *suspects))
        if overridden_suspects:
            _refuse_settings_if_overridden(dropped, overridden_suspects, skipped_super=True)
        else:  # Blame any method that is overridden.
            _refuse_settings_if_overridden(dropped, self.overridden_steps())

    def get_targets(
        self,
        anchor_list: list[list[Tensor]],
        valid_flag_list: list[list[Tensor]],
        batch_gt_instances: Sequence[InstanceData],
        batch_img_metas: Sequence[dict],
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Stock's targets, with the batch-wide normaliser as their `avg_factor`."""
        batch = zip(anchor_list, valid_flag_list, batch_gt_instances, batch_img_metas)
        instances_with_counts = []
        for anchors, valid_flags, instances, meta in batch:
            counts = []
            for level_anchors, level_flags in zip(anchors, valid_flags):
                inside = self._inside(level_anchors, level_flags, meta)
                counts.append(int(inside.sum()))
            instances_with_counts.append(with_level_counts(instances, counts))

        self.trace.scores = AnchorScores()
        stock_targets = super().get_targets(
            anchor_list, valid_flag_list, instances_with_counts, batch_img_metas, *args, **kwargs
        )
        self.trace.scores.split_by_level(anchor_list)

        labels = stock_targets[_LABELS]
        if isinstance(self.sampler, PseudoSampler):
            # Counted afresh, because MMDetection counts 1 for an image with no object.
            is_object = torch.cat(labels, dim=1) < self.num_classes
            count = is_object.sum()
        else:
            count = torch.as_tensor(stock_targets[_AVG_FACTOR], device=labels[0].device)
        targets = list(stock_targets)
        targets[_AVG_FACTOR] = self.normaliser(count)
        return tuple(targets)

    def _get_targets_single(
        self,
        flat_anchors: Tensor,
        valid_flags: Tensor,
        gt_instances: InstanceData,
        img_meta: dict,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Stock's targets for one image. The boxes' scores are recorded in `trace.scores`."""
        targets = super()._get_targets_single(
            flat_anchors, valid_flags, gt_instances, img_meta, *args, **kwargs
        )
        sampling_result = targets[_SAMPLING_RESULT]
        inside = self._inside(flat_anchors, valid_flags, img_meta)
        self.trace.scores.add_image(inside, gt_instances, sampling_result)
        return targets

    def loss_by_feat_single(
        self,
        cls_score: Tensor,
        bbox_pred: Tensor,
        anchors: Tensor,
        labels: Tensor,
        label_weights: Tensor,
        bbox_targets: Tensor,
        bbox_weights: Tensor,
        avg_factor: Any,
    ) -> tuple[Tensor, Tensor]:
        """One level's class loss and box loss."""
        box_scores = self.trace.scores.of_level(anchors)
        needs_soft_targets = (
            self.soft_target
            or self.label_smoothing
            or box_scores is not None
            or isinstance(self.loss_cls, QualityFocalLoss | VarifocalLoss)
        )
        base_is_changed = any(overrides_in_bases(self, StockSteps, 'loss_by_feat_single'))
        if base_is_changed or not needs_soft_targets:
            return super().loss_by_feat_single(
                widen(cls_score),
                widen(bbox_pred),
                anchors,
                labels,
                label_weights,
                bbox_targets,
                bbox_weights,
                avg_factor,
            )
        self.trace.made_soft_targets = True

        anchors = get_box_tensor(anchors).reshape(-1, 4)
        deltas = widen(as_rows(bbox_pred, 4))
        bbox_targets = bbox_targets.reshape(-1, 4)
        if self.reg_decoded_bbox:
            rows = BoxRows(self, deltas, anchors, bbox_targets)
            box_output = rows.predicted
        else:
            boxes = get_box_tensor(self.bbox_coder.decode(anchors, bbox_targets))
            rows = BoxRows(self, deltas, anchors, boxes)
            box_output = deltas
        bbox_weights = bbox_weights.reshape(-1, 4)
        loss_bbox = self.loss_bbox(box_output, bbox_targets, bbox_weights, avg_factor=avg_factor)

        ious = rows.soft_target_ious().view(labels.shape) if self.soft_target else None
        targets = with_soft_targets(self, ClassTargets(labels, label_weights), box_scores, ious)
        return level_class_loss(self, cls_score, targets, avg_factor), loss_bbox

    def overridden_steps(self) -> Iterator[str]:
        """The overrides that run only within MMDetection's own `loss_by_feat`."""
        yield from overrides(self, *STEPS)
        yield from overrides_in_bases(self, StockSteps, 'loss_by_feat')

    def check_settings_work_with_overrides(self) -> None:
        """Raise a UserError if an override forces the slow path, and a setting can't work there."""
        settings = list(self._unsupported_settings())
        if isinstance(getattr(self, 'assigner', None), ATSSAssigner):
            settings.append('ATSSAssigner')
        _refuse_settings_if_overridden(settings, self.overridden_steps())

    def _inside(self, anchors: Tensor, valid_flags: Tensor, meta: dict) -> Tensor:
        """The mask of the anchors that stock gives to the assigner."""
        border = self.train_cfg['allowed_border']
        return anchor_inside_flags(anchors, valid_flags, meta['img_shape'], border)

    def _unsupported_settings(self) -> Iterator[str]:
        """The settings in use that only the fast path can apply."""
        if self.ignore_background_above is not None:
            yield 'ignore_background_above'
        if self.padding != 'pad_shape':
            yield f'padding={self.padding!r}'
        if self.miner:
            yield 'train_cfg.miner'
        if reads_predictions(getattr(self, 'assigner', None)):
            yield 'aligned_topk'

    def _dropped_soft_targets(self, instances: Sequence[InstanceData]) -> Iterator[str]:
        """The sources of soft targets that the latest loss did not use."""
        made_soft_targets = self.trace.made_soft_targets
        if self.soft_target and not made_soft_targets:
            yield 'soft_target'
        if self.label_smoothing and not made_soft_targets:
            yield 'label_smoothing'
        data_has_scores = any('scores' in image for image in instances)
        scores_were_used = made_soft_targets and len(self.trace.scores.by_level) > 0
        if data_has_scores and not scores_were_used:
            yield 'Data whose boxes have scores'


def _unsupported_data(metas: Sequence[dict]) -> Iterator[str]:
    if any(meta.get('unlabelled_classes') for meta in metas):
        yield 'Data that leaves some classes unlabelled'


def _refuse_settings_if_overridden(
    settings: Iterable[str], changes: Iterable[str], skipped_super: bool = False
) -> None:
    """Raise a UserError if one of `settings` is in use and a method is overridden.

    Args:
        changes: Phrases such as "MyHead overrides loss". The message gives the first.
        skipped_super: Whether the override is known not to have called `super()`.
    """
    setting = next(iter(settings), None)
    change = next(iter(changes), None)
    if setting and change:
        how = ' without calling super()' if skipped_super else ''
        raise UserError(f'{setting} cannot be honoured, because {change}{how}. Remove one of them.')
