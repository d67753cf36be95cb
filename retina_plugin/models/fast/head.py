"""The head's `loss` and `predict`, which choose the fastest way to run the subnets."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from mmdet.models.utils import unpack_gt_instances
from mmdet.structures import SampleList
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor, nn

from retina_plugin.models.assigner import reads_predictions
from retina_plugin.models.extra.voting import outputs_after_vote
from retina_plugin.models.fast import detection, subnets
from retina_plugin.models.fast.fallback import falls_back, is_traced, overrides, overrides_in_bases
from retina_plugin.models.fast.stock_steps import STEPS, StockSteps
from retina_plugin.models.targets.box_losses import box_loss_obstacles
from retina_plugin.models.targets.building import build_targets
from retina_plugin.models.targets.class_losses import class_loss_obstacles
from retina_plugin.ops.fast.constants import widen
from retina_plugin.ops.fast.paths import takes_gpu_path

_FASTER_SUBNETS = 'Running the subnets faster'  # The path's name in the log.


class FastHead(StockSteps):
    """The part of `PriorRetinaHead` that saves time. No switch here changes a result.

    Args:
        sparse_box_tower: On a CPU, run the box subnet only on the cells that are read.
        packed_levels: On a GPU, run each subnet once in training, on a map that holds all levels
            side by side. Filler between the levels adds arithmetic, so None packs them only for a
            small batch.
        fused_relu: On an NVIDIA card in float16, train levels that are not packed with one kernel
            for each conv and its ReLU.
        threshold_first: When predicting, drop anchors by score before sorting and decoding.
    """

    def __init__(
        self,
        *args: Any,
        sparse_box_tower: bool = True,
        packed_levels: bool | None = None,
        fused_relu: bool = True,
        threshold_first: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.sparse_box_tower = sparse_box_tower
        self.packed_levels = packed_levels
        self.fused_relu = fused_relu
        self.threshold_first = threshold_first

    def loss(self, x: Sequence[Tensor], batch_data_samples: SampleList) -> dict[str, Any]:
        """The losses from the neck's features."""
        if not self._can_match_before_forward():
            return self.stock_loss(x, batch_data_samples)
        instances, ignored, metas = unpack_gt_instances(batch_data_samples)
        grid = self.anchor_cache.grid(x)
        targets = build_targets(self, grid, instances, metas, ignored)
        if self._packs_levels(x):
            logits, deltas = subnets.packed_outputs(self, x, grid.canvas)
            targets = targets.on_canvas(grid.canvas)
        elif self._has_sparse_box_subnet(x) and not any(box_loss_obstacles(self)):
            deltas = subnets.sparse_deltas(self, x, grid, targets.is_object)
            logits = self.class_logits(x)
        elif self.fused_relu and subnets.can_fuse(self, x):
            logits, deltas = subnets.fused_outputs(self, x)
        else:
            logits, deltas = self(x)
        return self.loss_by_targets(logits, deltas, targets)

    def predict(
        self, x: Sequence[Tensor], batch_data_samples: SampleList, rescale: bool = False
    ) -> list[InstanceData]:
        """The detections from the neck's features."""
        self.settle_score_thr()
        if not self._predicts_sparsely(x):
            return super().predict(x, batch_data_samples, rescale)
        metas = [sample.metainfo for sample in batch_data_samples]
        grid = self.anchor_cache.grid(x)
        candidates = detection.find_candidates(self, self.class_logits(x), self.test_cfg)
        is_candidate = detection.candidate_mask(candidates, grid, len(metas))
        deltas = subnets.sparse_deltas(self, x, grid, is_candidate)
        return detection.detect(self, candidates, deltas, metas, self.test_cfg, rescale)

    def loss_and_predict(
        self,
        x: Sequence[Tensor],
        batch_data_samples: SampleList,
        proposal_cfg: ConfigDict | None = None,
        rescale: bool = False,
    ) -> tuple[dict[str, Any], list[InstanceData]]:
        """What `loss` and `predict` give, from one pass of the subnets."""
        self.settle_score_thr()
        if proposal_cfg is not None:  # The head is the first stage of a two-stage detector.
            if rescale:  # Stock's method can't rescale.
                return self._dense_loss_and_predict(x, batch_data_samples, proposal_cfg, rescale)
            return super().loss_and_predict(x, batch_data_samples, proposal_cfg)
        if any(overrides(self, 'loss', 'predict')):
            return self.loss(x, batch_data_samples), self.predict(x, batch_data_samples, rescale)

        trains_sparsely = self._can_match_before_forward() and not any(box_loss_obstacles(self))
        if not trains_sparsely or not self._predicts_sparsely(x):
            return self._dense_loss_and_predict(x, batch_data_samples, cfg=None, rescale=rescale)

        instances, ignored, metas = unpack_gt_instances(batch_data_samples)
        grid = self.anchor_cache.grid(x)
        targets = build_targets(self, grid, instances, metas, ignored)
        logits = self.class_logits(x)
        candidates = detection.find_candidates(self, logits, self.test_cfg)
        is_candidate = detection.candidate_mask(candidates, grid, len(metas))
        is_needed = targets.is_object | is_candidate
        deltas = subnets.sparse_deltas(self, x, grid, is_needed)
        losses = self.loss_by_targets(logits, deltas, targets)
        return losses, detection.detect(self, candidates, deltas, metas, self.test_cfg, rescale)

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
        self.settle_score_thr()
        if cfg is None:
            cfg = self.test_cfg
        if self.voting:
            cls_scores, bbox_preds = outputs_after_vote(self, cls_scores, bbox_preds)
        if score_factors is None and self._can_threshold_first(cfg):
            candidates = detection.find_candidates(self, cls_scores, cfg)
            return detection.detect(
                self, candidates, bbox_preds, batch_img_metas, cfg, rescale, with_nms
            )
        logits = [widen(level) for level in cls_scores]
        deltas = [widen(level) for level in bbox_preds]
        return super().predict_by_feat(
            logits, deltas, score_factors, batch_img_metas, cfg, rescale, with_nms
        )

    def class_logits(self, x: Sequence[Tensor]) -> list[Tensor]:
        """The class subnet's output alone, for each level."""
        if any(subnets.subnet_obstacles(self)):
            logits, _ = self(x)
            return logits
        subnet = nn.Sequential(*self.cls_convs, self.retina_cls)
        return [subnet(level) for level in x]

    def _dense_loss_and_predict(
        self, x: Sequence[Tensor], samples: SampleList, cfg: ConfigDict | None, rescale: bool
    ) -> tuple[dict[str, Any], list[InstanceData]]:
        """`loss_and_predict` with the subnets run on every anchor. No `cfg` means `test_cfg`."""
        instances, ignored, metas = unpack_gt_instances(samples)
        logits, deltas = self(x)
        losses = self.loss_by_feat(logits, deltas, instances, metas, ignored)
        found = self.predict_by_feat(
            logits, deltas, batch_img_metas=metas, cfg=cfg, rescale=rescale
        )
        return losses, found

    def _can_match_before_forward(self) -> bool:
        """Whether anchors can be matched before the subnets run, which lets those skip work."""
        if is_traced() or reads_predictions(self.assigner):
            return False
        return not falls_back(self, _FASTER_SUBNETS, self._loss_obstacles())

    def _loss_obstacles(self) -> Iterator[str]:
        """The reasons why the loss needs the subnets' whole output on each level."""
        if self.miner:
            yield 'the miner reads every anchor'
        yield from overrides_in_bases(self, FastHead, 'loss')
        yield from overrides(self, 'loss_by_feat', *STEPS)
        yield from subnets.subnet_obstacles(self)

    def _packs_levels(self, x: Sequence[Tensor]) -> bool:
        if not takes_gpu_path(x[0].device):
            return False
        wanted = self.packed_levels
        if wanted is None:
            wanted = subnets.is_small_batch(self, x)
        if not wanted or not subnets.are_plain(self):
            return False
        loss_obstacles = chain(class_loss_obstacles(self), box_loss_obstacles(self))
        return not any(loss_obstacles)

    def _has_sparse_box_subnet(self, x: Sequence[Tensor]) -> bool:
        on_cpu = not takes_gpu_path(x[0].device)
        is_plain_subnet = bool(subnets.plain_box_convs(self))
        return self.sparse_box_tower and on_cpu and is_plain_subnet

    def _predicts_sparsely(self, x: Sequence[Tensor]) -> bool:
        """Whether the box subnet need only run on the anchors that score high enough."""
        if self.voting or is_traced() or not self._has_sparse_box_subnet(x):
            return False
        obstacles = chain(
            overrides(self, 'predict_by_feat'),
            overrides_in_bases(self, FastHead, 'predict'),
            subnets.subnet_obstacles(self),
        )
        if falls_back(self, _FASTER_SUBNETS, obstacles):
            return False
        return self._can_threshold_first(self.test_cfg)

    def _can_threshold_first(self, cfg: ConfigDict) -> bool:
        """Whether anchors can be dropped by score before their boxes are decoded."""
        obstacles = chain(
            detection.decoding_obstacles(self, cfg),
            overrides_in_bases(self, FastHead, 'predict_by_feat'),
        )
        return self.threshold_first and not falls_back(self, 'Thresholding first', obstacles)
