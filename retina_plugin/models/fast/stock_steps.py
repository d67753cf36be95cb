"""Stock's own steps from boxes to losses, which the head takes when a subclass overrides one."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from mmdet.models.dense_heads import RetinaHead
from mmdet.models.losses import QualityFocalLoss, VarifocalLoss
from mmdet.models.task_modules import ATSSAssigner, PseudoSampler
from mmdet.models.task_modules.prior_generators import anchor_inside_flags
from mmdet.models.utils import unpack_gt_instances
from mmdet.structures import SampleList
from mmdet.structures.bbox import get_box_tensor
from mmdet.utils import reduce_mean
from mmengine.dist import get_world_size
from mmengine.structures import InstanceData
from torch import Tensor

from retina_plugin.errors import UserError
from retina_plugin.models.assigner import reads_predictions
from retina_plugin.models.fast.fallback import overrides, overrides_behind
from retina_plugin.models.targets import level_losses
from retina_plugin.models.targets.building import with_counts
from retina_plugin.ops.fast.constants import widen

STEPS = (
    'get_anchors',
    'get_targets',
    '_get_targets_single',
    'loss_by_feat_single',
    'get_positive_infos',
)
_NO_SUPER = ' without calling super()'


class StockSteps(RetinaHead):
    """The part of `PriorRetinaHead` that brings its settings to those steps, or refuses them."""

    label_smoothing: float
    soft_target: str | None
    guided_loss: bool
    # Whether this pass has been through our soft targets, and through our `loss_by_feat`.
    _softened = _reached = False

    def normaliser(self, count: Tensor) -> Tensor:
        """max(1, object anchors on all ranks), shared out, since DDP averages the gradients."""
        if not self.training:  # In validation, ranks may run different numbers of batches.
            return count.float().clamp(min=1)
        return reduce_mean(count.float()).clamp(min=1 / get_world_size())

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
        border, instances = self.train_cfg['allowed_border'], []
        for *levels, each, meta in zip(
            anchor_list, valid_flag_list, batch_gt_instances, batch_img_metas
        ):
            inside = (
                anchor_inside_flags(*level, meta['img_shape'], border) for level in zip(*levels)
            )
            instances.append(with_counts(each, [int(level.sum()) for level in inside]))
        found = super().get_targets(
            anchor_list, valid_flag_list, instances, batch_img_metas, *args, **kwargs
        )
        count = torch.as_tensor(found[4], device=found[0][0].device)
        if isinstance(self.sampler, PseudoSampler):  # Stock counts 1 for an image with no object.
            count = torch.stack([(labels < self.num_classes).sum() for labels in found[0]]).sum()
        return *found[:4], self.normaliser(count), *found[5:]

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
        soft = self.soft_target or self.label_smoothing
        soft = soft or isinstance(self.loss_cls, QualityFocalLoss | VarifocalLoss)
        if not soft or any(overrides_behind(self, StockSteps, 'loss_by_feat_single')):
            targets = labels, label_weights, bbox_targets, bbox_weights
            outputs = widen(cls_score), widen(bbox_pred)
            return super().loss_by_feat_single(*outputs, anchors, *targets, avg_factor)
        self._softened = True
        anchors, wanted = get_box_tensor(anchors).reshape(-1, 4), bbox_targets.reshape(-1, 4)
        boxes = wanted if self.reg_decoded_bbox else self.bbox_coder.decode(anchors, wanted)
        deltas = widen(level_losses.as_rows(bbox_pred, 4))
        rows = level_losses.BoxRows(self, deltas, anchors, get_box_tensor(boxes))
        ones = torch.ones_like(label_weights).flatten()
        scores = level_losses.object_scores(self, ones, rows.soft_target())
        assert scores is not None
        given = labels, label_weights, scores.view(labels.shape), avg_factor
        found = rows.predicted if self.reg_decoded_bbox else deltas
        return (
            level_losses.class_loss(self, cls_score, *given),
            self.loss_bbox(found, wanted, bbox_weights.reshape(-1, 4), avg_factor=avg_factor),
        )

    def losses_by_stock_steps(
        self,
        logits: Sequence[Tensor],
        deltas: Sequence[Tensor],
        instances: Sequence[InstanceData],
        metas: Sequence[dict],
        ignored: Sequence[InstanceData | None] | None,
    ) -> dict[str, Any]:
        """Stock's `loss_by_feat`. Raises UserError where it would drop one of our settings."""
        _refuse(_beyond_stock_data(instances, metas), self.changed_steps())
        self.refuse_clashes()
        self._softened = False
        losses = super().loss_by_feat(logits, deltas, instances, metas, ignored)
        _refuse(self._unsoftened(), overrides(self, 'loss_by_feat_single'), _NO_SUPER)
        _refuse(self._unsoftened(), self.changed_steps())
        return losses

    def losses_by_stock_calls(self, x: Sequence[Tensor], samples: SampleList) -> dict[str, Any]:
        """Stock's `loss`. Raises UserError if a new `loss_by_feat` drops one of our settings."""
        self._softened = self._reached = False
        losses = super().loss(x, samples)
        if not self._reached:
            instances, _, metas = unpack_gt_instances(samples)
            dropped = [*self._beyond_stock_steps(), *self._unsoftened()]
            dropped += [*_beyond_stock_data(instances, metas), *['guided_loss'] * self.guided_loss]
            _refuse(dropped, overrides(self, 'loss_by_feat', 'loss'), _NO_SUPER)
        return losses

    def changed_steps(self) -> Iterator[str]:
        """Whatever needs stock's `loss_by_feat` to run, in words."""
        yield from overrides(self, *STEPS)
        yield from overrides_behind(self, StockSteps, 'loss_by_feat')

    def refuse_clashes(self) -> None:
        """Raise UserError for a setting that an overridden step leaves no place for."""
        _refuse(self._beyond_stock_steps(), self.changed_steps())
        if isinstance(getattr(self, 'assigner', None), ATSSAssigner):
            _refuse(['ATSSAssigner'], self.changed_steps())

    def _beyond_stock_steps(self) -> Iterator[str]:
        if self.ignore_background_above is not None:
            yield 'ignore_background_above'
        if self.padding != 'pad_shape':
            yield f'padding={self.padding!r}'
        if self.miner:
            yield 'train_cfg.miner'
        if reads_predictions(getattr(self, 'assigner', None)):
            yield 'aligned_topk'

    def _unsoftened(self) -> list[str]:
        names = () if self._softened else ('soft_target', 'label_smoothing')
        return [name for name in names if getattr(self, name)]


def _beyond_stock_data(instances: Sequence[InstanceData], metas: Sequence[dict]) -> Iterator[str]:
    if any('scores' in each for each in instances):
        yield 'Data whose boxes have scores'
    if any(meta.get('unlabelled_classes') for meta in metas):
        yield 'Data that leaves some classes unlabelled'


def _refuse(settings: Iterable[str], changes: Iterable[str], how: str = '') -> None:
    for setting, change in zip(settings, changes):
        raise UserError(f'{setting} cannot be honoured, because {change}{how}. Remove one of them.')
