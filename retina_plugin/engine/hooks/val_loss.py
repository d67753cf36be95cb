"""The training loss, measured on the validation images."""

from typing import Any

import torch
from mmdet.models.dense_heads import AnchorHead, FCOSHead, GuidedAnchorHead, RetinaHead, VFNetHead
from mmdet.models.detectors import RPN, SingleStageDetector
from mmdet.models.detectors import KnowledgeDistillationSingleStageDetector as Distiller
from mmdet.registry import HOOKS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmengine.dist import all_gather_object
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmengine.structures import InstanceData
from torch import Tensor

from retina_plugin.config.lookup import dicts_in, type_name
from retina_plugin.engine.parts import bare_model
from retina_plugin.models.fast.fallback import foreign_methods, steps_aside


@HOOKS.register_module()
class ValLossHook(Hook):
    """Adds `val_loss` and its parts to the metrics, for anchor-based and FCOS heads.

    It reuses the features that prediction computed, so only the head runs twice.
    """

    priority = 'HIGHEST'  # The other hooks read the metrics after this one adds to them.

    def __init__(self) -> None:
        self._handle: Any = None
        self._features: Any = None
        self._losses: list[dict[str, float]] = []  # One for each image: that of its batch.
        self._tiles: list[dict[str, float]] = []  # One for each tile of the image in hand.
        self._boxes_are_resized = False

    def before_val_epoch(self, runner: Runner) -> None:
        model = bare_model(runner)
        head = getattr(model, 'bbox_head', None)
        # Other heads' losses wait for all ranks, which need not validate in step.
        kinds = RetinaHead if runner.distributed else AnchorHead | FCOSHead
        # Others give their head a teacher's outputs, labels of their own, or a part in the masks.
        is_whole = isinstance(model, SingleStageDetector) and not isinstance(model, Distiller | RPN)
        differs_in_eval = isinstance(head, GuidedAnchorHead | VFNetHead)
        if not is_whole or differs_in_eval or not isinstance(head, kinds) or not head.train_cfg:
            return
        if steps_aside(self, 'The validation loss', foreign_methods(model, 'loss', 'extract_feat')):
            return  # The head's loss on the neck's output is not what such a detector trains on.
        steps = [type_name(step) for step in dicts_in(runner.cfg.get('val_dataloader'))]
        later = steps[steps.index('LoadAnnotations') :] if 'LoadAnnotations' in steps else []
        self._boxes_are_resized = any('Resize' in name for name in later)
        self._losses = []
        last = model.neck if model.with_neck else model.backbone
        self._handle = last.register_forward_hook(self._keep)

    def _keep(self, module: Any, inputs: Any, features: Any) -> None:
        self._features = features

    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        tiles, self._tiles = self._tiles, []
        self._losses += [_mean(tiles)] if tiles else self._measure(runner, outputs)

    def after_tiles(self, runner: Runner, outputs: Any) -> None:
        """An image that is predicted by tiles has the mean of their losses."""
        self._tiles += self._measure(runner, outputs)

    def _measure(self, runner: Runner, outputs: Any) -> list[dict[str, float]]:
        features, self._features = self._features, None
        if features is None or not all('instances' in s or 'gt_instances' in s for s in outputs):
            return []
        model = bare_model(runner)
        samples = [self._in_input_pixels(sample, features[0].device) for sample in outputs]
        with torch.no_grad():
            losses = model.bbox_head.loss(tuple(level.float() for level in features), samples)
        logged = model.parse_losses(losses)[1]
        values = {f'val_{name}': float(value) for name, value in logged.items() if 'loss' in name}
        return [values] * len(samples)

    def _in_input_pixels(self, sample: DetDataSample, device: torch.device) -> DetDataSample:
        """A test pipeline leaves the ground truth in the original image's pixels, for scoring."""
        scale = torch.tensor(sample.get('scale_factor', (1, 1)), dtype=torch.float32).repeat(2)
        if 'instances' in sample:
            objects, ignored = (
                _instances([each for each in sample.instances if bool(each['ignore_flag']) is flag])
                for flag in (False, True)
            )
        else:
            objects, ignored = sample.gt_instances, sample.get('ignored_instances', _instances([]))
            scale = torch.ones(4) if self._boxes_are_resized else scale

        def scaled(instances: InstanceData) -> InstanceData:
            boxes: Tensor = get_box_tensor(instances.bboxes).to(device) * scale.to(device)
            return InstanceData(bboxes=boxes, labels=instances.labels.to(device))

        return DetDataSample(
            metainfo=sample.metainfo,
            gt_instances=scaled(objects),
            ignored_instances=scaled(ignored),
        )

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        if self._handle is None:
            return
        self._handle.remove()
        self._handle = None
        # Ranks take images in turn, and those past the data set's end are repeats.
        ranks = all_gather_object(self._losses)
        losses = [
            values
            for rank, share in enumerate(ranks)
            for values in share[: len(range(rank, len(runner.val_dataloader.dataset), len(ranks)))]
        ]
        if losses:
            metrics.update(_mean(losses))


def _mean(losses: list[dict[str, float]]) -> dict[str, float]:
    return {name: sum(values[name] for values in losses) / len(losses) for name in losses[0]}


def _instances(records: list[dict[str, Any]]) -> InstanceData:
    boxes = torch.tensor([list(each['bbox']) for each in records], dtype=torch.float32)
    labels = torch.tensor([each['bbox_label'] for each in records], dtype=torch.long)
    return InstanceData(bboxes=boxes.reshape(-1, 4), labels=labels)
