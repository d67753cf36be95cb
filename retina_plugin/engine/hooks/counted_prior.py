"""Counting `prior_prob='data'` before a head's weights are drawn."""

import math
from typing import Any

import numpy as np
import torch
from mmdet.models.utils import unpack_gt_instances
from mmdet.registry import HOOKS
from mmengine import dist
from mmengine.dataset import pseudo_collate
from mmengine.hooks import Hook
from mmengine.optim import BaseOptimWrapper
from mmengine.runner import Runner

from retina_plugin.compat.process_state import kept_state
from retina_plugin.engine.parts import bare_model
from retina_plugin.engine.seeded_batches import derive_seed, seed_host
from retina_plugin.errors import UserError
from retina_plugin.models.assigner import reads_predictions
from retina_plugin.models.fast.fallback import overrides
from retina_plugin.models.fast.stock_steps import STEPS
from retina_plugin.models.prior import FROM_DATA, settle_prior, stored_prior
from retina_plugin.models.targets.building import build_targets
from retina_plugin.ops.extra.aligned import Predictions
from retina_plugin.ops.matching import AnchorState


@HOOKS.register_module()
class CountedPriorHook(Hook):
    """Gives the head object anchors / (trained anchors x classes), and stores it in the config.

    The sample and its augmentation don't depend on the run's seed, so every rank and every resumed
    run counts the same. A run that only scores takes the number from its checkpoint.

    Args:
        images: How many training images to count on, at most.
    """

    priority = 'HIGHEST'

    def __init__(self, images: int = 256) -> None:
        self.images = images

    def before_run(self, runner: Runner) -> None:
        head = _uncounted_head(runner)
        trains = isinstance(runner.optim_wrapper, BaseOptimWrapper)
        if head is None or not trains:
            return
        dataset = runner.train_dataloader.dataset
        shuffled = np.random.default_rng(0).permutation(len(dataset))
        chosen = sorted(shuffled[: self.images].tolist())
        with kept_state():  # The weights that are drawn next are those of any other prior.
            counts = [_count_anchors(bare_model(runner), dataset, index) for index in chosen]
        objects, anchors = np.sum(counts, axis=0)
        if not 0 < objects < anchors:
            raise UserError(
                f"prior_prob='data' can't be counted: {objects:,} of {anchors:,} anchors match an "
                f'object in {len(chosen):,} training images. Run `retina check`, or give a number.'
            )
        prior = [float(objects / (anchors * head.num_classes))]
        dist.broadcast_object_list(prior)
        _settle(runner, head, prior[0])
        runner.logger.info(
            f'Counted prior_prob={prior[0]:.3g}: {objects:,} of {anchors:,} anchors match an '
            f'object in {len(chosen):,} training images, and there are {head.num_classes} classes.'
        )

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        head = _uncounted_head(runner)
        prior = stored_prior(checkpoint)
        if head is not None and prior:
            _settle(runner, head, prior)


def _uncounted_head(runner: Runner) -> Any:
    head = getattr(bare_model(runner), 'bbox_head', None)
    return head if getattr(head, 'prior_prob', None) == FROM_DATA else None


def _settle(runner: Runner, head: Any, prior: Any) -> None:
    head.set_prior(prior)
    settle_prior(runner.cfg.get('model', {}), prior)


@torch.no_grad()
def _count_anchors(detector: Any, dataset: Any, index: int) -> tuple[int, int]:
    """An image's object anchors, and those that are not ignored. The network is not run."""
    head = detector.bbox_head
    seed_host(derive_seed(index))
    batch = detector.data_preprocessor(pseudo_collate([dataset[index]]), False)
    instances, ignored, metas = unpack_gt_instances(batch['data_samples'])
    pixels = batch['inputs']
    height, width = pixels.shape[-2:]
    sizes = [
        (math.ceil(height / stride_y), math.ceil(width / stride_x))
        for stride_x, stride_y in head.prior_generator.strides
    ]
    if any(overrides(head, *STEPS)):
        anchors, valid_flags = head.get_anchors(sizes, metas, pixels.device)
        labels, weights, *_ = head.get_targets(anchors, valid_flags, instances, metas, ignored)
        is_object = torch.cat(labels, dim=1) < head.num_classes
        is_trained = torch.cat(weights, dim=1) > 0
    else:
        grid = head.anchor_cache.grid([pixels.new_empty(0, 0, *size) for size in sizes])
        predictions = None
        if reads_predictions(head.assigner):
            predictions = Predictions.fresh(grid.anchors.boxes, head.num_classes)
        targets = build_targets(head, grid, instances, metas, ignored, predictions)
        is_object = targets.is_object
        is_trained = targets.state != AnchorState.IGNORE
    return int(is_object.sum()), int(is_trained.sum())
