"""Online hard example mining: the baseline that the focal loss paper argues against."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from mmdet.registry import TASK_UTILS
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

from retina_plugin.errors import UserError
from retina_plugin.models.targets.anchor_targets import Targets
from retina_plugin.models.targets.box_losses import ious_for_soft_targets
from retina_plugin.models.targets.class_losses import class_loss_by_anchor, class_targets
from retina_plugin.models.targets.protocol import Head
from retina_plugin.ops.layout import rows_by_image
from retina_plugin.ops.matching import AnchorState


@TASK_UTILS.register_module()
class OHEMAnchorMiner:
    """Trains on each image's hardest anchors only. `PriorRetinaHead` reads `train_cfg.miner`.

    Anchors are ranked by their class loss on the targets that training uses, soft or hard. NMS on
    their predicted boxes thins them, and all but the first `batch_size` are ignored. The losses
    keep their normaliser, the number of object anchors before mining, so that they can be compared
    with the losses of a head that does not mine.

    Args:
        batch_size: Anchors kept for each image.
        nms_iou: The NMS threshold, or None for no NMS.
        neg_pos_ratio: With 3, keep objects and background at 1:3. None ranks them together.
    """

    def __init__(
        self, batch_size: int = 128, nms_iou: float | None = 0.5, neg_pos_ratio: float | None = None
    ) -> None:
        if not isinstance(batch_size, int) or batch_size < 1:
            raise UserError(f"The miner's batch_size must be 1 or more, not {batch_size!r}.")
        if nms_iou is not None and not 0 < nms_iou <= 1:
            raise UserError(f'nms_iou must be in (0, 1] or None, not {nms_iou!r}.')
        if neg_pos_ratio is not None and neg_pos_ratio <= 0:
            raise UserError(f'neg_pos_ratio must be above 0 or None, not {neg_pos_ratio!r}.')
        self.batch_size = batch_size
        self.nms_iou = nms_iou
        self.neg_pos_ratio = neg_pos_ratio

    @torch.no_grad()
    def __call__(
        self, head: Head, logits: Sequence[Tensor], deltas: Sequence[Tensor], targets: Targets
    ) -> Targets:
        """`targets`, with every anchor that was not mined set to ignore."""
        mined_states = torch.full_like(targets.state, AnchorState.IGNORE)
        ious = ious_for_soft_targets(head, deltas, targets)
        training_targets = class_targets(head, targets, ious)
        delta_rows = rows_by_image(deltas, 4).float()  # (B, N, 4)
        for image, states in enumerate(targets.state):
            anchor_losses = class_loss_by_anchor(head, logits, training_targets, image).float()
            boxes = head.bbox_coder.decode(targets.anchors, delta_rows[image])
            kept = self.select(anchor_losses, get_box_tensor(boxes), states)
            mined_states[image, kept] = states[kept]
        return replace(targets, state=mined_states)

    def select(self, losses: Tensor, boxes: Tensor, state: Tensor) -> Tensor:
        """The indices to train on, from one image's (N,) losses, (N, 4) boxes and (N,) states."""
        if self.neg_pos_ratio is None:
            return self._hardest(losses, boxes, state != AnchorState.IGNORE, self.batch_size)
        object_quota = max(1, int(self.batch_size / (1 + self.neg_pos_ratio)))
        objects = self._hardest(losses, boxes, state == AnchorState.OBJECT, object_quota)
        # An image with no objects still teaches a little background.
        quota_by_ratio = round(self.neg_pos_ratio * max(1, len(objects)))
        background_quota = min(quota_by_ratio, self.batch_size - len(objects))
        background = self._hardest(losses, boxes, state == AnchorState.BACKGROUND, background_quota)
        return torch.cat([objects, background])

    def _hardest(self, losses: Tensor, boxes: Tensor, eligible: Tensor, count: int) -> Tensor:
        """The indices of the `count` eligible anchors with the greatest loss that survive NMS."""
        from torchvision.ops import nms  # Here, as importing torchvision takes a second.

        candidates = eligible.nonzero()[:, 0]
        hardest_first = losses[candidates].argsort(descending=True, stable=True)
        ranked = candidates[hardest_first]
        if self.nms_iou is None:
            return ranked[:count]
        # NMS is quadratic, and whether an anchor survives depends only on harder ones. So it runs
        # on the hardest few, and on twice as many until enough survive.
        num_tried = 4 * count
        while True:
            tried = ranked[:num_tried]
            survivors = nms(boxes[tried], losses[tried], self.nms_iou)
            kept = tried[survivors]
            if len(kept) >= count or num_tried >= len(ranked):
                return kept[:count]
            num_tried *= 2
