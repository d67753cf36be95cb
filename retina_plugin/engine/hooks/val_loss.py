"""The training loss, measured on the validation images."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from mmdet.models.dense_heads import AnchorHead, FCOSHead, GuidedAnchorHead, RetinaHead, VFNetHead
from mmdet.models.detectors import RPN, SingleStageDetector
from mmdet.models.detectors import KnowledgeDistillationSingleStageDetector as Distiller
from mmdet.models.utils import unpack_gt_instances
from mmdet.registry import HOOKS
from mmdet.structures import DetDataSample, SampleList
from mmdet.structures.bbox import get_box_tensor
from mmengine.dist import all_gather_object
from mmengine.hooks import Hook
from mmengine.logging import print_log
from mmengine.runner import Runner
from mmengine.structures import InstanceData
from torch import Tensor

from retina_plugin.config.lookup import dicts_in, type_name
from retina_plugin.engine.parts import bare_model
from retina_plugin.models.fast.fallback import foreign_methods, overrides
from retina_plugin.models.head import PriorRetinaHead
from retina_plugin.ops.fast.paths import takes_gpu_path

Losses = dict[str, Any]  # As a head gives them.
Logged = dict[str, float]


@HOOKS.register_module()
class ValLossHook(Hook):
    """Adds `val_loss` and its parts to the metrics, for anchor-based and FCOS heads.

    It is the mean of each image's own loss, whatever the batch size. `PriorRetinaHead` gives that
    and the boxes in one pass. Any other head runs again, on the features that prediction computed.
    """

    priority = 'HIGHEST'  # The other hooks read the metrics after this one adds to them.

    def __init__(self) -> None:
        self._is_active = False
        self._obstacle: str | None = None  # The log names it once.
        self._boxes_are_resized = False
        self._attached = ExitStack()
        self._features: Sequence[Tensor] | None = None
        self._from_one_pass: list[Losses] = []  # For each image or tile of the last step.
        self._by_tile: list[Logged] = []  # For the large image in hand.
        self._by_image: list[Logged] = []

    def before_val_epoch(self, runner: Runner) -> None:
        model = bare_model(runner)
        has_loss = _has_loss(model, runner.distributed)
        obstacle = next(foreign_methods(model, 'loss', 'extract_feat'), None)
        if has_loss and obstacle and obstacle != self._obstacle:
            print_log(f'The validation loss is left out, because {obstacle}.', 'current')
        self._obstacle = obstacle
        self._is_active = has_loss and not obstacle
        steps = [type_name(step) for step in dicts_in(runner.cfg.get('val_dataloader'))]
        later = steps[steps.index('LoadAnnotations') :] if 'LoadAnnotations' in steps else []
        self._boxes_are_resized = any('Resize' in name for name in later)
        self._by_image = []

    def before_val_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        # Only for the step, so that other hooks meet the model as it is.
        self._attached.close()
        if not self._is_active:
            return
        model = bare_model(runner)
        if _can_share_pass(model):
            model.predict = partial(self._predict_with_losses, model)
            self._attached.callback(delattr, model, 'predict')
        else:
            last = model.neck if model.with_neck else model.backbone
            self._attached.enter_context(last.register_forward_hook(self._keep_features))

    def after_tiles(self, runner: Runner, outputs: Any) -> None:
        """An image that is predicted by tiles has the mean of their losses."""
        self._by_tile += self._last_losses(bare_model(runner), outputs)

    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._attached.close()
        if self._by_tile:
            self._by_image.append(_mean(self._by_tile))
            self._by_tile = []
        else:
            self._by_image += self._last_losses(bare_model(runner), outputs)

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        if not self._is_active:
            return
        ranks = all_gather_object(self._by_image)
        losses = []
        for rank, share in enumerate(ranks):
            # Ranks take images in turn, and those past the data set's end are repeats.
            losses += share[: len(range(rank, len(runner.val_dataloader.dataset), len(ranks)))]
        if losses:
            metrics.update(_mean(losses))

    def _keep_features(self, module: Any, inputs: Any, features: Sequence[Tensor]) -> None:
        self._features = features

    def _predict_with_losses(
        self, model: Any, images: Tensor, samples: SampleList, rescale: bool = True
    ) -> SampleList:
        """Stands in for `SingleStageDetector.predict`."""
        if not _are_labelled(samples):
            return SingleStageDetector.predict(model, images, samples, rescale)
        labelled = [self._in_input_pixels(sample, images.device) for sample in samples]
        features = model.extract_feat(images)
        self._from_one_pass, found = _one_pass(model.bbox_head, features, labelled, rescale)
        return model.add_pred_to_datasample(samples, found)

    @torch.no_grad()
    def _last_losses(self, model: Any, outputs: SampleList) -> list[Logged]:
        """For each image or tile of the last step, if they have labels."""
        losses = self._from_one_pass
        if self._features is not None and _are_labelled(outputs):
            features = [level.float() for level in self._features]
            labelled = [self._in_input_pixels(sample, features[0].device) for sample in outputs]
            losses = [
                model.bbox_head.loss(_of_image(features, place), [sample])
                for place, sample in enumerate(labelled)
            ]
        self._features = None
        self._from_one_pass = []
        return [_logged(model, own) for own in losses]

    def _in_input_pixels(self, sample: DetDataSample, device: torch.device) -> DetDataSample:
        """A test pipeline leaves the ground truth in the original image's pixels, for scoring."""
        scale = torch.tensor(sample.get('scale_factor', (1, 1)), dtype=torch.float32).repeat(2)
        if 'instances' in sample:
            objects = _instances([box for box in sample.instances if not box['ignore_flag']])
            ignored = _instances([box for box in sample.instances if box['ignore_flag']])
        else:
            objects = sample.gt_instances
            ignored = sample.get('ignored_instances', _instances([]))
            scale = torch.ones(4) if self._boxes_are_resized else scale

        def scaled(instances: InstanceData) -> InstanceData:
            boxes: Tensor = get_box_tensor(instances.bboxes)
            boxes = boxes * scale.to(boxes.device)
            return InstanceData(bboxes=boxes.to(device), labels=instances.labels.to(device))

        return DetDataSample(
            metainfo={key: value for key, value in sample.metainfo_items() if key != 'instances'},
            gt_instances=scaled(objects),
            ignored_instances=scaled(ignored),
        )


def _has_loss(model: Any, distributed: bool) -> bool:
    """Whether the head's loss on the neck's output is what the detector trains on."""
    head = getattr(model, 'bbox_head', None)
    # Other heads' losses wait for all ranks, which need not validate in step.
    kinds = RetinaHead if distributed else AnchorHead | FCOSHead
    # Others give their head a teacher's outputs, labels of their own, or a part in the masks.
    is_whole = isinstance(model, SingleStageDetector) and not isinstance(model, Distiller | RPN)
    differs_in_eval = isinstance(head, GuidedAnchorHead | VFNetHead)
    return is_whole and not differs_in_eval and isinstance(head, kinds) and bool(head.train_cfg)


def _can_share_pass(model: Any) -> bool:
    """Whether no `predict` or `loss` of anyone's own would be bypassed."""
    head = model.bbox_head
    is_stock = getattr(model.predict, '__func__', None) is SingleStageDetector.predict
    if not is_stock or any(foreign_methods(model, 'predict')):
        return False
    return isinstance(head, PriorRetinaHead) and not any(overrides(head, 'loss', 'predict'))


def _one_pass(
    head: PriorRetinaHead, features: Sequence[Tensor], samples: SampleList, rescale: bool
) -> tuple[list[Losses], list[InstanceData]]:
    """Each image's losses and detections."""
    losses = []
    if takes_gpu_path(features[0].device):
        logits, deltas = head(features)
        for place, sample in enumerate(samples):
            objects, ignored, metas = unpack_gt_instances([sample])
            outputs = _of_image(logits, place), _of_image(deltas, place)
            losses.append(head.loss_by_feat(*outputs, objects, metas, ignored))
        metas = [sample.metainfo for sample in samples]
        return losses, head.predict_by_feat(logits, deltas, batch_img_metas=metas, rescale=rescale)
    # A CPU gains nothing from a batch, and this way skips the box subnet's unread cells.
    found = []
    for place, sample in enumerate(samples):
        own, boxes = head.loss_and_predict(_of_image(features, place), [sample], rescale=rescale)
        losses.append(own)
        found += boxes
    return losses, found


def _of_image(levels: Sequence[Tensor], place: int) -> tuple[Tensor, ...]:
    return tuple(level[place : place + 1] for level in levels)


def _are_labelled(samples: SampleList) -> bool:
    return all('instances' in sample or 'gt_instances' in sample for sample in samples)


def _logged(model: Any, losses: Losses) -> Logged:
    _, logged = model.parse_losses(losses)
    return {f'val_{name}': float(value) for name, value in logged.items() if 'loss' in name}


def _mean(losses: list[Logged]) -> Logged:
    return {name: sum(values[name] for values in losses) / len(losses) for name in losses[0]}


def _instances(records: list[dict[str, Any]]) -> InstanceData:
    boxes = torch.tensor([list(box['bbox']) for box in records], dtype=torch.float32)
    labels = torch.tensor([box['bbox_label'] for box in records], dtype=torch.long)
    return InstanceData(bboxes=boxes.reshape(-1, 4), labels=labels)
