"""`PriorRetinaHead`, which stands in for MMDetection's `RetinaHead`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from mmdet.models.losses import QualityFocalLoss
from mmdet.models.utils import unpack_gt_instances
from mmdet.registry import MODELS, TASK_UTILS
from mmdet.structures import SampleList
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor, nn

from retina_plugin.errors import UserError
from retina_plugin.models import prior
from retina_plugin.models.assigner import reads_predictions
from retina_plugin.models.extra.voting import outputs_after_vote
from retina_plugin.models.fast import detection, subnets
from retina_plugin.models.fast.fallback import (
    is_traced,
    overrides,
    overrides_behind,
    remembered,
    steps_aside,
)
from retina_plugin.models.fast.stock_steps import STEPS, StockSteps
from retina_plugin.models.targets import level_losses
from retina_plugin.models.targets.anchor_cache import AnchorCache, Grid
from retina_plugin.models.targets.building import Targets, build_targets
from retina_plugin.models.targets.missing_labels import ignore_likely_objects
from retina_plugin.ops.extra.aligned import Predictions
from retina_plugin.ops.fast.constants import widen
from retina_plugin.ops.fast.paths import takes_gpu_path
from retina_plugin.ops.fast.sampled_backward import sampled_tower
from retina_plugin.ops.fast.sparse_tower import sparse_tower
from retina_plugin.ops.matching import AnchorState

Losses = tuple[list[Tensor], list[Tensor], Tensor]  # By level, and the anchors in each state.

_PAPER_INIT = {'type': 'Normal', 'layer': 'Conv2d', 'std': 0.01}
_SOFT_TARGETS = (None, 'iou', 'anchor_iou')
_PADDING_RULES = ('pad_shape', 'center')


@MODELS.register_module()
@remembered
class PriorRetinaHead(StockSteps):
    """RetinaNet's class and box subnets. It takes `RetinaHead`'s keys and has its state dict.

    Any of `RetinaHead`'s methods can be overridden, and any layer hooked. A fast path that would
    bypass it then steps aside.

    Args:
        prior_prob: What a fresh head scores: a number, one for each class, None for no prior, or
            'data' to count it on the training data. `test_cfg.score_thr='prior'` follows it.
        label_smoothing: Moves each target y to y * (1 - s) + s / 2.
        soft_target: An object anchor's target is the IoU of its box with the predicted box
            ('iou') or with the anchor ('anchor_iou'), in place of 1. With the assigner's
            `aligned_topk`, 'iou' is the match's quality, which also weighs the box loss.
        padding: Ignore the anchors beyond an image's 'pad_shape', or those whose 'center' is
            past the image.
        sparse_box_tower: On a CPU, run the box subnet only on the cells that are read.
        packed_levels: On a GPU, train the subnets once, on all levels side by side.
        threshold_first: When predicting, drop anchors by score before sorting and decoding.
        anchor_cache_size: How many input shapes' anchors to keep.
        ignore_background_above: For data with unlabelled objects: a background anchor that
            scores over this, away from every box, is ignored.
        sampled_backward: On a CPU, take the class subnet's gradient from about this many cells an
            image. It is faster, and adds noise.
        guided_loss: Scale the class loss to the size of the box loss, as Sampling-Free does.
        voting: When predicting, move each box to the mean of the like ones around it, and scale
            its scores by how many there are.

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
        sparse_box_tower: bool = True,
        packed_levels: bool = True,
        threshold_first: bool = True,
        anchor_cache_size: int = 16,
        ignore_background_above: float | None = None,
        sampled_backward: int | None = None,
        guided_loss: bool = False,
        voting: bool = False,
        init_cfg: Any = None,
        **kwargs: Any,
    ) -> None:
        # Stock reads `use_sigmoid` from the loss's config, which need not say. So ask the loss.
        if 'loss_cls' in kwargs and getattr(MODELS.build(kwargs['loss_cls']), 'use_sigmoid', False):
            kwargs['loss_cls'] = {**kwargs['loss_cls'], 'use_sigmoid': True}
        init_cfg, prior_prob = prior.with_prior(init_cfg or _PAPER_INIT, prior_prob)
        super().__init__(num_classes, in_channels, *args, init_cfg=init_cfg, **kwargs)
        self.label_smoothing, self.soft_target, self.padding = label_smoothing, soft_target, padding
        self.sparse_box_tower, self.threshold_first = sparse_box_tower, threshold_first
        self.packed_levels, self.guided_loss = packed_levels, guided_loss
        self.sampled_backward, self.voting = sampled_backward, voting
        self._anchor_cache = AnchorCache(self.prior_generator, anchor_cache_size)
        self.ignore_background_above = ignore_background_above
        miner = (self.train_cfg or {}).get('miner')
        self.miner = miner and TASK_UTILS.build(miner)
        self.set_prior(prior_prob)

    def set_prior(self, prior_prob: prior.Prior) -> None:
        """Take the prior that `init_weights` will write, and check the settings against it."""
        self.prior_prob = prior_prob
        self._check_settings()
        if prior_prob != prior.COUNTED:
            self._settle_floor()

    def _settle_floor(self) -> None:
        if self.test_cfg and self.test_cfg.get('score_thr') == prior.FROM_PRIOR:
            floor = prior.score_floor(self.prior_prob, self.num_classes)
            self.test_cfg = ConfigDict(self.test_cfg, score_thr=floor)

    def _check_settings(self) -> None:
        fresh = 0 if self.prior_prob == prior.COUNTED else self.prior_bias().sigmoid().max()
        above = self.ignore_background_above
        if above is not None and not (self.use_sigmoid_cls and fresh < above < 1):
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
        if self.voting and not detection.has_plain_sigmoid(self):
            raise UserError('voting needs a plain sigmoid for each class. Set voting=False.')
        if self.label_smoothing and isinstance(self.loss_cls, QualityFocalLoss):
            raise UserError('QualityFocalLoss fixes background at 0: remove label_smoothing.')
        if self.bbox_coder.encode_size != 4:
            raise UserError('PriorRetinaHead needs a bbox_coder with four values a box.')
        cells = self.sampled_backward
        if cells is not None and not (type(cells) is int and cells > 0 and self.sparse_box_tower):
            raise UserError('sampled_backward must be 1 or more, and needs sparse_box_tower.')
        if cells and not subnets.class_convs(self):
            raise UserError('sampled_backward needs subnets of plain convs, with no norm_cfg.')
        self.refuse_clashes()

    @property
    def anchor_cache(self) -> AnchorCache:
        """The anchors of the head's present `prior_generator`."""
        if self._anchor_cache.generator is not self.prior_generator:
            self._anchor_cache = AnchorCache(self.prior_generator, self._anchor_cache.size)
        return self._anchor_cache

    def prior_bias(self) -> Tensor:
        """The (num_classes,) bias that the last class conv starts with."""
        return prior.prior_bias(self.prior_prob, self.num_classes)

    def loss(self, x: Sequence[Tensor], batch_data_samples: SampleList) -> dict[str, Any]:
        """The losses from the neck's features."""
        if is_traced() or steps_aside(self, 'Running the subnets faster', self.loss_watchers()):
            return self.losses_by_stock_calls(x, batch_data_samples)
        instances, ignored, metas = unpack_gt_instances(batch_data_samples)
        grid = self.anchor_cache.grid(x)
        match = partial(build_targets, self, grid, instances, metas, ignored)
        logits, deltas, targets = self.matched_outputs(x, grid, match)
        normaliser = self.normaliser(targets.count)
        return self.named(*self.matched_losses(logits, deltas, grid, targets, normaliser))

    def loss_watchers(self) -> Iterator[str]:
        """Whatever needs the subnets' whole output on each level, in words."""
        if self.miner:
            yield 'the miner reads every anchor'
        yield from overrides_behind(self, PriorRetinaHead, 'loss')
        yield from overrides(self, 'loss_by_feat', *STEPS)
        yield from subnets.subnet_watchers(self)

    def matched_outputs(
        self, x: Sequence[Tensor], grid: Grid, match: Callable[[Predictions | None], Targets]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor], Targets]:
        """Logits, deltas and their targets, by the fastest way to run the subnets on the device."""
        if reads_predictions(self.assigner):
            logits, deltas = self(x)
            predicted = level_losses.predictions(self, logits, deltas, grid.anchors.boxes)
            return logits, deltas, match(predicted)
        targets = match(None)
        on_gpu, class_convs = takes_gpu_path(x[0].device), subnets.class_convs(self)
        box_convs = None if any(level_losses.unusual_box_loss(self)) else subnets.box_convs(self)
        packs = on_gpu and self.packed_levels and not any(level_losses.unusual_class_loss(self))
        if packs and class_convs and box_convs:
            canvas, packed = grid.canvas, grid.canvas.pack(x)
            logits, deltas = [canvas.run(class_convs, packed)], [canvas.run(box_convs, packed)]
            targets = targets.on(canvas)
        elif not on_gpu and self.sparse_box_tower and box_convs:
            # Matching does not depend on the network, so it can say where boxes are needed.
            levels = zip(targets.is_object.split(grid.counts, dim=1), grid.sizes)
            cells = [marked.view(len(marked), *size, -1).any(dim=3) for marked, size in levels]
            deltas = sparse_tower(box_convs, x, cells)
            if self.sampled_backward and class_convs:
                logits = sampled_tower(class_convs, x, self.sampled_backward)
            else:
                logits = self.class_logits(x)
        else:
            logits, deltas = self(x)
        return logits, deltas, targets

    def loss_by_feat(
        self,
        cls_scores: Sequence[Tensor],
        bbox_preds: Sequence[Tensor],
        batch_gt_instances: Sequence[InstanceData],
        batch_img_metas: Sequence[dict],
        batch_gt_instances_ignore: Sequence[InstanceData | None] | None = None,
    ) -> dict[str, Any]:
        """`loss_cls` and `loss_bbox` for each level, and an image's mean anchors in each state."""
        given = batch_gt_instances, batch_img_metas, batch_gt_instances_ignore
        self._reached = True
        if steps_aside(self, 'The fast path to targets and losses', self.changed_steps()):
            return self._guided(self.losses_by_stock_steps(cls_scores, bbox_preds, *given))
        grid = self.anchor_cache.grid(cls_scores)
        predicted = level_losses.predictions(self, cls_scores, bbox_preds, grid.anchors.boxes)
        targets = build_targets(self, grid, *given, predicted)
        if self.miner:
            targets = self.miner(self, cls_scores, bbox_preds, targets)
        normaliser = self.normaliser(targets.count)
        return self.named(*self.matched_losses(cls_scores, bbox_preds, grid, targets, normaliser))

    def matched_losses(
        self,
        logits: Sequence[Tensor],
        deltas: Sequence[Tensor],
        grid: Grid,
        targets: Targets,
        normaliser: Tensor,
    ) -> Losses:
        """From the subnets' outputs and their targets."""
        if (above := self.ignore_background_above) is not None:
            targets = ignore_likely_objects(logits, targets, self.cls_out_channels, above)
        state = targets.state
        used = torch.stack([targets.is_object, state == AnchorState.BACKGROUND]).sum(dim=(1, 2))
        # A canvas has more anchors than the grid, so the ignored ones are those that are left.
        left = len(state) * len(grid.anchors) - used.sum(dim=0, keepdim=True)
        states = torch.cat([used, left]) / len(state)
        return *level_losses.losses(self, logits, deltas, targets, normaliser), states

    def named(self, of_class: list[Tensor], of_box: list[Tensor], states: Tensor) -> dict[str, Any]:
        """`Losses` under the names that are logged."""
        counts = zip(('anchors_object', 'anchors_background', 'anchors_ignored'), states)
        return self._guided({'loss_cls': of_class, 'loss_bbox': of_box, **dict(counts)})

    def _guided(self, losses: dict[str, Any]) -> dict[str, Any]:
        if self.guided_loss:
            of_class, of_box = (torch.stack(losses[name]) for name in ('loss_cls', 'loss_bbox'))
            ratio = of_box.detach().sum() / of_class.detach().sum().clamp(min=1e-12)
            losses['loss_cls'] = list(of_class * ratio)
        return losses

    def predict(
        self, x: Sequence[Tensor], batch_data_samples: SampleList, rescale: bool = False
    ) -> list[InstanceData]:
        """The detections from the neck's features."""
        self._settle_floor()
        if not self._predicts_sparsely(x):
            return super().predict(x, batch_data_samples, rescale)
        grid = self.anchor_cache.grid(x)
        candidates = detection.find_candidates(self, self.class_logits(x), self.test_cfg)
        deltas = self._deltas_at(x, grid, detection.candidate_mask(candidates, grid, len(x[0])))
        metas = [sample.metainfo for sample in batch_data_samples]
        return detection.detect(self, candidates, deltas, metas, self.test_cfg, rescale)

    def loss_and_predict(
        self,
        x: Sequence[Tensor],
        batch_data_samples: SampleList,
        proposal_cfg: ConfigDict | None = None,
        rescale: bool = False,
    ) -> tuple[dict[str, Any], list[InstanceData]]:
        """What `loss` and `predict` give, from one pass of the subnets."""
        self._settle_floor()
        if proposal_cfg is not None:
            return super().loss_and_predict(x, batch_data_samples, proposal_cfg)
        if any(overrides(self, 'loss', 'predict')):
            return self.loss(x, batch_data_samples), self.predict(x, batch_data_samples, rescale)
        instances, ignored, metas = unpack_gt_instances(batch_data_samples)
        dense = reads_predictions(self.assigner) or any(self.loss_watchers())
        if dense or any(level_losses.unusual_box_loss(self)) or not self._predicts_sparsely(x):
            logits, deltas = self(x)
            losses = self.loss_by_feat(logits, deltas, instances, metas, ignored)
            found = self.predict_by_feat(logits, deltas, batch_img_metas=metas, rescale=rescale)
            return losses, found
        grid = self.anchor_cache.grid(x)
        targets = build_targets(self, grid, instances, metas, ignored)
        logits = self.class_logits(x)
        candidates = detection.find_candidates(self, logits, self.test_cfg)
        needed = targets.is_object | detection.candidate_mask(candidates, grid, len(metas))
        deltas = self._deltas_at(x, grid, needed)
        normaliser = self.normaliser(targets.count)
        losses = self.named(*self.matched_losses(logits, deltas, grid, targets, normaliser))
        return losses, detection.detect(self, candidates, deltas, metas, self.test_cfg, rescale)

    def _predicts_sparsely(self, x: Sequence[Tensor]) -> bool:
        if self.voting or not (self.sparse_box_tower and self.threshold_first):
            return False
        if takes_gpu_path(x[0].device) or is_traced() or not subnets.box_convs(self):
            return False
        obstacles = chain(
            overrides(self, 'predict_by_feat'),
            overrides_behind(self, PriorRetinaHead, 'predict'),
            detection.decoding_obstacles(self, self.test_cfg),
            subnets.subnet_watchers(self),
        )
        return not steps_aside(self, 'Running the subnets faster', obstacles)

    def _deltas_at(self, x: Sequence[Tensor], grid: Grid, anchors: Tensor) -> list[Tensor]:
        levels = zip(anchors.split(grid.counts, dim=1), grid.sizes)
        cells = [marked.view(len(marked), *size, -1).any(dim=3) for marked, size in levels]
        return sparse_tower(subnets.box_convs(self) or [], x, cells)

    def predict_by_feat(
        self,
        cls_scores: Sequence[Tensor],
        bbox_preds: Sequence[Tensor],
        score_factors: Sequence[Tensor] | None = None,
        batch_img_metas: Sequence[dict] = (),
        cfg: ConfigDict | None = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[InstanceData]:
        """The detections from the subnets' outputs, decoded in float32."""
        self._settle_floor()
        if self.voting:
            cls_scores, bbox_preds = outputs_after_vote(self, cls_scores, bbox_preds)
        cfg = self.test_cfg if cfg is None else cfg
        rest = batch_img_metas, cfg, rescale, with_nms
        behind = overrides_behind(self, PriorRetinaHead, 'predict_by_feat')
        watchers = chain(detection.decoding_obstacles(self, cfg), behind)
        plain = score_factors is not None or not self.threshold_first
        if plain or steps_aside(self, 'Thresholding first', watchers):
            wide = ([*map(widen, maps)] for maps in (cls_scores, bbox_preds))
            return super().predict_by_feat(*wide, score_factors, *rest)
        candidates = detection.find_candidates(self, cls_scores, cfg)
        return detection.detect(self, candidates, bbox_preds, *rest)

    def class_logits(self, x: Sequence[Tensor]) -> list[Tensor]:
        """The class subnet's output alone, for each level."""
        if any(subnets.subnet_watchers(self)):
            return self(x)[0]
        subnet = nn.Sequential(*self.cls_convs, self.retina_cls)
        return [subnet(level) for level in x]
