"""`PriorRetinaHead`, which stands in for MMDetection's `RetinaHead`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from mmdet.registry import MODELS, TASK_UTILS
from mmdet.utils import reduce_mean
from mmengine import ConfigDict
from mmengine.dist import get_world_size
from mmengine.structures import InstanceData
from torch import Tensor

from retina_plugin.compat import coco_scores
from retina_plugin.models import prior
from retina_plugin.models.checks.head import check_settings
from retina_plugin.models.extra import prior_init
from retina_plugin.models.extra.guided_loss import scaled_to_box_loss
from retina_plugin.models.extra.missing_labels import ignore_likely_objects
from retina_plugin.models.fast.fallback import falls_back, overrides, record_methods
from retina_plugin.models.fast.head import FastHead
from retina_plugin.models.targets.anchor_cache import AnchorCache
from retina_plugin.models.targets.anchor_targets import Targets
from retina_plugin.models.targets.box_losses import box_losses
from retina_plugin.models.targets.building import build_targets, predictions_for_assigner
from retina_plugin.models.targets.class_losses import class_losses, class_targets

_PAPER_INIT = {'type': 'Normal', 'layer': 'Conv2d', 'std': 0.01}


@MODELS.register_module()
@record_methods
class PriorRetinaHead(FastHead):
    """RetinaNet's class and box subnets. It takes `RetinaHead`'s keys and has its state dict.

    Any of `RetinaHead`'s methods can be overridden, and any layer hooked. A fast path that would
    bypass the override or the hook then falls back to MMDetection's own code.

    Args:
        prior_prob: What a fresh head scores: a number, one for each class, None for no prior, or
            'data' to count it on the training data. With `test_cfg.score_thr='prior'`, the score
            threshold is the sum of the classes' priors.
        label_smoothing: A value s moves each target y to y * (1 - s) + s / 2.
        soft_target: An object anchor's target is the IoU of its box with the predicted box
            ('iou') or with the anchor ('anchor_iou'), instead of 1. With the assigner's
            `aligned_topk`, 'iou' is the match's quality, which also weighs the box loss.
        padding: Which anchors are ignored as padding. 'pad_shape' ignores those beyond the image's
            padded shape, and 'center' those whose centre is outside the image.
        ignore_background_above: For data with unlabelled objects: a background anchor that
            scores over this, away from every box, is ignored.
        guided_loss: Scale the class loss to the size of the box loss (Chen et al., 2019).
        voting: When predicting, move each box to the mean of the similar boxes around it, and
            scale its scores by how many such boxes there are.
        anchor_cache_size: How many input shapes' anchors to keep.
        kwargs: The switches of the fast paths, which `FastHead` lists, and `RetinaHead`'s keys.

    Raises:
        UserError: A setting is out of range, or can't go with the class loss or an override.
    """

    test_cfg: ConfigDict

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        *args: Any,
        prior_prob: prior.Prior = prior.DEFAULT_PRIOR,
        label_smoothing: float = 0.0,
        soft_target: str | None = None,
        padding: str = 'pad_shape',
        ignore_background_above: float | None = None,
        guided_loss: bool = False,
        voting: bool = False,
        anchor_cache_size: int = 16,
        init_cfg: Any = None,
        **kwargs: Any,
    ) -> None:
        if 'loss_cls' in kwargs:
            kwargs['loss_cls'] = _with_use_sigmoid(kwargs['loss_cls'])
        init_cfg = init_cfg or _PAPER_INIT
        prior_prob = prior_init.resolve_prior(init_cfg, prior_prob)
        init_cfg = prior_init.append_prior_step(init_cfg)
        super().__init__(num_classes, in_channels, *args, init_cfg=init_cfg, **kwargs)
        self.label_smoothing = label_smoothing
        self.soft_target = soft_target
        self.padding = padding
        self.ignore_background_above = ignore_background_above
        self.guided_loss = guided_loss
        self.voting = voting
        miner_cfg = (self.train_cfg or {}).get('miner')
        self.miner = TASK_UTILS.build(miner_cfg) if miner_cfg else None
        self._anchor_cache = AnchorCache(self.prior_generator, anchor_cache_size)
        self.set_prior(prior_prob)
        if any(overrides(self, 'init_weights')):
            self.init_weights = partial(prior_init.init_weights_keeping_prior, self)
        coco_scores.install()  # A runner builds its model before its data.

    def set_prior(self, prior_prob: prior.Prior) -> None:
        """Store the prior that `init_weights` will write, and check the settings against it."""
        self.prior_prob = prior_prob
        check_settings(self)
        self.check_settings_work_with_overrides()
        if prior_prob != prior.FROM_DATA:
            self.settle_score_thr()

    def prior_bias(self) -> Tensor:
        """The (num_classes,) bias that the last class conv starts with."""
        return prior.prior_bias(self.prior_prob, self.num_classes)

    def settle_score_thr(self) -> None:
        """Replace `test_cfg.score_thr='prior'` with a number."""
        if self.test_cfg and self.test_cfg.get('score_thr') == prior.FROM_PRIOR:
            score_thr = prior.score_floor(self.prior_prob, self.num_classes)
            self.test_cfg = ConfigDict(self.test_cfg, score_thr=score_thr)

    @property
    def anchor_cache(self) -> AnchorCache:
        """The anchors of the head's present `prior_generator`."""
        if self._anchor_cache.generator is not self.prior_generator:
            self._anchor_cache = AnchorCache(self.prior_generator, self._anchor_cache.size)
        return self._anchor_cache

    def loss_by_feat(
        self,
        cls_scores: Sequence[Tensor],
        bbox_preds: Sequence[Tensor],
        batch_gt_instances: Sequence[InstanceData],
        batch_img_metas: Sequence[dict],
        batch_gt_instances_ignore: Sequence[InstanceData | None] | None = None,
    ) -> dict[str, Any]:
        """Match the anchors to the boxes, and give the losses of the subnets' outputs."""
        self.trace.reached_loss_by_feat = True
        if falls_back(self, 'The fast path to targets and losses', self.overridden_steps()):
            losses = self.stock_loss_by_feat(
                cls_scores,
                bbox_preds,
                batch_gt_instances,
                batch_img_metas,
                batch_gt_instances_ignore,
            )
            return scaled_to_box_loss(losses) if self.guided_loss else losses

        grid = self.anchor_cache.grid(cls_scores)
        predictions = predictions_for_assigner(self, cls_scores, bbox_preds, grid)
        targets = build_targets(
            self, grid, batch_gt_instances, batch_img_metas, batch_gt_instances_ignore, predictions
        )
        if self.miner:
            targets = self.miner(self, cls_scores, bbox_preds, targets)
        return self.loss_by_targets(cls_scores, bbox_preds, targets)

    def loss_by_targets(
        self, logits: Sequence[Tensor], deltas: Sequence[Tensor], targets: Targets
    ) -> dict[str, Any]:
        """`loss_cls` and `loss_bbox` for each level, and the number of anchors in each state.

        The class loss is summed over object and background anchors, and the box loss over object
        anchors. Both are divided by the number of object anchors.
        """
        if self.ignore_background_above is not None:
            targets = ignore_likely_objects(
                logits, targets, self.num_classes, self.ignore_background_above
            )
        normaliser = self.normaliser(targets.local_normaliser)
        loss_bbox, ious = box_losses(self, deltas, targets, normaliser)
        loss_cls = class_losses(self, logits, class_targets(self, targets, ious), normaliser)
        losses = {'loss_cls': loss_cls, 'loss_bbox': loss_bbox, **targets.state_counts()}
        return scaled_to_box_loss(losses) if self.guided_loss else losses

    def normaliser(self, object_anchors: Tensor) -> Tensor:
        """What the losses are divided by: the object anchors of all ranks, and at least 1.

        DDP averages the ranks' gradients, so that total is divided by the number of ranks.
        """
        if not self.training:  # In validation, ranks may run different numbers of batches.
            return object_anchors.float().clamp(min=1)
        mean_over_ranks = reduce_mean(object_anchors.float())
        lowest_mean = 1 / get_world_size()  # The mean when the total over all ranks is 1.
        return mean_over_ranks.clamp(min=lowest_mean)


def _with_use_sigmoid(loss_cfg: dict[str, Any]) -> dict[str, Any]:
    """The loss's config with a `use_sigmoid` key, which `RetinaHead` reads.

    A config may leave that key out, so the loss is built here and its attribute is read.
    """
    loss = MODELS.build(loss_cfg)
    use_sigmoid = getattr(loss, 'use_sigmoid', loss_cfg.get('use_sigmoid', False))

    # The loss's class may not accept the added key. The registry calls `type` with the other keys,
    # so a function in that place can return the loss that was built above.
    def already_built(**_ignored: Any) -> Any:
        return loss

    return {**loss_cfg, 'use_sigmoid': use_sigmoid, 'type': already_built}
