"""`PriorRetinaHead`, which stands in for MMDetection's `RetinaHead`."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models.dense_heads import RetinaHead
from mmdet.models.losses import QualityFocalLoss
from mmdet.models.utils import unpack_gt_instances
from mmdet.registry import MODELS, TASK_UTILS
from mmdet.structures import SampleList
from mmdet.utils import reduce_mean
from mmengine import ConfigDict
from mmengine.dist import get_world_size
from mmengine.structures import InstanceData
from torch import Tensor, nn

from retina_plugin.errors import UserError
from retina_plugin.models import level_losses
from retina_plugin.models.anchor_cache import AnchorCache, Grid
from retina_plugin.models.detection import detect, marked_anchors
from retina_plugin.models.missing_labels import ignore_likely_objects
from retina_plugin.models.prior import DEFAULT_PRIOR, Prior, prior_bias, with_prior
from retina_plugin.models.targets import Targets, build_targets
from retina_plugin.ops.matching import AnchorState
from retina_plugin.ops.sparse_tower import sparse_tower

_PAPER_INIT = {'type': 'Normal', 'layer': 'Conv2d', 'std': 0.01}
_SOFT_TARGETS = (None, 'iou', 'anchor_iou')
_PADDING_RULES = ('pad_shape', 'center')


@MODELS.register_module()
class PriorRetinaHead(RetinaHead):
    """RetinaNet's class and box subnets. It takes `RetinaHead`'s keys and has its state dict.

    Args:
        prior_prob: What a fresh head scores: a number, one for each class, or None for no prior.
        label_smoothing: Moves each target y to y * (1 - s) + s / 2.
        soft_target: An object anchor's target is the IoU of its box with the predicted box
            ('iou') or with the anchor ('anchor_iou'), in place of 1.
        padding: Ignore the anchors beyond an image's 'pad_shape', or those whose 'center' is
            past the image.
        sparse_box_tower: On a CPU, run the box subnet only on the cells that are read.
        threshold_first: When predicting, drop anchors by score before sorting and decoding.
        anchor_cache_size: How many input shapes' anchors to keep.
        ignore_background_above: For data with unlabelled objects: a background anchor that
            scores over this, away from every box, is ignored.

    Raises:
        UserError: A setting is out of range, or the class loss can't take the soft targets.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        *args: Any,
        prior_prob: Prior = DEFAULT_PRIOR,
        label_smoothing: float = 0.0,
        soft_target: str | None = None,
        padding: str = 'pad_shape',
        sparse_box_tower: bool = True,
        threshold_first: bool = True,
        anchor_cache_size: int = 16,
        ignore_background_above: float | None = None,
        init_cfg: Any = None,
        **kwargs: Any,
    ) -> None:
        # Stock reads `use_sigmoid` from the loss's config, which need not say. So ask the loss.
        if 'loss_cls' in kwargs and getattr(MODELS.build(kwargs['loss_cls']), 'use_sigmoid', False):
            kwargs['loss_cls'] = {**kwargs['loss_cls'], 'use_sigmoid': True}
        init_cfg, self.prior_prob = with_prior(init_cfg or _PAPER_INIT, prior_prob)
        super().__init__(num_classes, in_channels, *args, init_cfg=init_cfg, **kwargs)
        self.label_smoothing, self.soft_target, self.padding = label_smoothing, soft_target, padding
        self.sparse_box_tower, self.threshold_first = sparse_box_tower, threshold_first
        self.anchor_cache = AnchorCache(self.prior_generator, anchor_cache_size)
        self.ignore_background_above = ignore_background_above
        miner = (self.train_cfg or {}).get('miner')
        self.miner = miner and TASK_UTILS.build(miner)
        self._check_settings()

    def _check_settings(self) -> None:
        bias, above = self.prior_bias(), self.ignore_background_above
        if above is not None and not (self.use_sigmoid_cls and bias.sigmoid().max() < above < 1):
            raise UserError(
                f'ignore_background_above is {above}. It needs a loss with use_sigmoid=True, and '
                'must be under 1 and over the prior_prob that a fresh head scores.'
            )
        if above is not None and self.miner:
            raise UserError('ignore_background_above would ignore what the miner picks.')
        if self.soft_target not in _SOFT_TARGETS:
            raise UserError(f'soft_target is {self.soft_target!r}, not one of {_SOFT_TARGETS}.')
        if self.padding not in _PADDING_RULES:
            raise UserError(f'padding is {self.padding!r}, not one of {_PADDING_RULES}.')
        if not 0 <= self.label_smoothing < 1:
            raise UserError(f'label_smoothing must be in [0, 1), not {self.label_smoothing}.')
        if (self.soft_target or self.label_smoothing) and not self.use_sigmoid_cls:
            raise UserError('soft_target and label_smoothing need a loss with use_sigmoid=True.')
        if self.label_smoothing and isinstance(self.loss_cls, QualityFocalLoss):
            raise UserError('QualityFocalLoss fixes background at 0: remove label_smoothing.')
        if self.bbox_coder.encode_size != 4:
            raise UserError('PriorRetinaHead needs a bbox_coder with four values a box.')

    def prior_bias(self) -> Tensor:
        """The (num_classes,) bias that the last class conv starts with."""
        return prior_bias(self.prior_prob, self.num_classes)

    def loss(self, x: Sequence[Tensor], batch_data_samples: SampleList) -> dict[str, Any]:
        """The losses from the neck's features."""
        if self.miner or not self._can_skip_cells(x[0], 'loss_by_feat'):
            return super().loss(x, batch_data_samples)
        # Matching does not depend on the network, so it can say where boxes are needed.
        instances, ignored, metas = unpack_gt_instances(batch_data_samples)
        grid = self.anchor_cache.grid(x)
        targets = build_targets(self, grid, instances, metas, ignored)
        levels = zip(targets.is_object.split(grid.counts, dim=1), grid.sizes)
        marked = [is_object.view(len(is_object), *size, -1) for is_object, size in levels]
        return self._losses(self.class_logits(x), self._box_deltas(x, marked), grid, targets)

    def loss_by_feat(
        self,
        cls_scores: Sequence[Tensor],
        bbox_preds: Sequence[Tensor],
        batch_gt_instances: Sequence[InstanceData],
        batch_img_metas: Sequence[dict],
        batch_gt_instances_ignore: Sequence[InstanceData | None] | None = None,
    ) -> dict[str, Any]:
        """`loss_cls` and `loss_bbox` for each level, and an image's mean anchors in each state."""
        grid = self.anchor_cache.grid(cls_scores)
        targets = build_targets(
            self, grid, batch_gt_instances, batch_img_metas, batch_gt_instances_ignore
        )
        if self.miner:
            targets = self.miner(self, cls_scores, bbox_preds, targets)
        return self._losses(cls_scores, bbox_preds, grid, targets)

    def _losses(
        self, logits: Sequence[Tensor], deltas: Sequence[Tensor], grid: Grid, targets: Targets
    ) -> dict[str, Any]:
        if (above := self.ignore_background_above) is not None:
            targets = ignore_likely_objects(logits, targets, self.cls_out_channels, above)
        normaliser = self._normaliser(targets.count.float())
        rows = level_losses.box_rows(level_losses.joined(deltas), targets, pick=deltas[0].is_cpu)
        scores = level_losses.object_scores(self, rows, targets)
        by_level = [None] * len(logits) if scores is None else scores.split(grid.counts, dim=1)
        class_losses = [
            level_losses.class_loss(self, *level, normaliser)
            for level in zip(logits, targets.by_level(grid.counts), by_level)
        ]
        assert grid.on_level is not None
        box_losses = level_losses.box_losses(self, rows, grid.on_level, normaliser)
        images = len(targets.state)
        return {
            'loss_cls': class_losses,
            'loss_bbox': box_losses,
            'anchors_object': targets.is_object.sum() / images,
            'anchors_background': (targets.state == AnchorState.BACKGROUND).sum() / images,
            'anchors_ignored': (targets.state == AnchorState.IGNORE).sum() / images,
        }

    def _normaliser(self, count: Tensor) -> Tensor:
        """max(1, object anchors on all ranks), shared out, since DDP averages the gradients."""
        if not self.training:  # In validation, ranks may run different numbers of batches.
            return count.clamp(min=1)
        return reduce_mean(count).clamp(min=1 / get_world_size())

    def predict(
        self, x: Sequence[Tensor], batch_data_samples: SampleList, rescale: bool = False
    ) -> list[InstanceData]:
        """The detections from the neck's features."""
        if not self._can_skip_cells(x[0], 'predict_by_feat'):
            return super().predict(x, batch_data_samples, rescale)
        logits = self.class_logits(x)
        marked = marked_anchors(self, logits, self.test_cfg)
        metas = [sample.metainfo for sample in batch_data_samples]
        return detect(self, logits, self._box_deltas(x, marked), marked, metas, None, rescale, True)

    def predict_by_feat(
        self,
        cls_scores: Sequence[Tensor],
        bbox_preds: Sequence[Tensor],
        score_factors: None = None,
        batch_img_metas: Sequence[dict] = (),
        cfg: ConfigDict | None = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[InstanceData]:
        """The detections from the subnets' outputs, decoded in float32."""
        if score_factors is not None:
            raise UserError('PriorRetinaHead has no score_factors.')
        marked = marked_anchors(self, cls_scores, self.test_cfg if cfg is None else cfg)
        return detect(self, cls_scores, bbox_preds, marked, batch_img_metas, cfg, rescale, with_nms)

    def class_logits(self, x: Sequence[Tensor]) -> list[Tensor]:
        """The class subnet's output alone, for each level."""
        subnet = nn.Sequential(*self.cls_convs, self.retina_cls)
        return [subnet(level) for level in x]

    def _box_deltas(self, x: Sequence[Tensor], marked: Sequence[Tensor]) -> list[Tensor]:
        """The box subnet's output, right for the anchors in the (B, H, W, anchors) masks."""
        convs = [*(layer.conv for layer in self.reg_convs), self.retina_reg]
        return sparse_tower(convs, x, [level.any(dim=3) for level in marked])

    def _can_skip_cells(self, feature: Tensor, caller: str) -> bool:
        """Whether the sparse tower is exact here, and bypasses nothing that a subclass added."""
        inherited = all(
            getattr(type(self), name) is getattr(PriorRetinaHead, name)
            for name in ('_init_layers', 'forward', 'forward_single', caller)
        )
        plain = all(
            type(layer.conv) is nn.Conv2d and not layer.with_norm for layer in self.reg_convs
        )
        tracing = torch.jit.is_tracing() or torch.compiler.is_compiling()
        return self.sparse_box_tower and feature.is_cpu and inherited and plain and not tracing
