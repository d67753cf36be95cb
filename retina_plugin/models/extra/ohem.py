"""Online hard example mining: the baseline that the focal loss paper argues against."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torchvision
from mmdet.registry import TASK_UTILS
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

from retina_plugin.errors import UserError
from retina_plugin.models.targets.building import Targets
from retina_plugin.models.targets.protocol import Head
from retina_plugin.ops.matching import AnchorState


@TASK_UTILS.register_module()
class OHEMAnchorMiner:
    """Trains on each image's hardest anchors only. `PriorRetinaHead` reads `train_cfg.miner`.

    Anchors are ranked by class loss, thinned by NMS on their predicted boxes, and all but the
    first `batch_size` are ignored. The losses keep their normaliser, the number of object anchors
    before mining, so that they compare with the other methods'.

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
        self.batch_size, self.nms_iou, self.neg_pos_ratio = batch_size, nms_iou, neg_pos_ratio

    @torch.no_grad()
    def __call__(
        self, head: Head, logits: Sequence[Tensor], deltas: Sequence[Tensor], targets: Targets
    ) -> Targets:
        """`targets`, with every anchor that was not mined set to ignore."""
        state = torch.full_like(targets.state, AnchorState.IGNORE)
        for image, states in enumerate(targets.state):
            rows = _image_rows(logits, image, head.cls_out_channels)
            labels = targets.labels[targets.box[image]]
            hardness = head.loss_cls(rows, labels, reduction_override='none')
            boxes = head.bbox_coder.decode(targets.anchors, _image_rows(deltas, image, 4))
            kept = self.select(hardness.view(len(rows), -1).sum(1), get_box_tensor(boxes), states)
            state[image, kept] = states[kept]
        return replace(targets, state=state)

    def select(self, hardness: Tensor, boxes: Tensor, state: Tensor) -> Tensor:
        """The indices to train on, from one image's (N,) losses, (N, 4) boxes and (N,) states."""
        if self.neg_pos_ratio is None:
            return self._hardest(hardness, boxes, state != AnchorState.IGNORE, self.batch_size)
        quota = max(1, int(self.batch_size / (1 + self.neg_pos_ratio)))
        objects = self._hardest(hardness, boxes, state == AnchorState.OBJECT, quota)
        # An image with no objects still teaches a little background.
        quota = min(
            self.batch_size - len(objects), round(self.neg_pos_ratio * max(1, len(objects)))
        )
        background = self._hardest(hardness, boxes, state == AnchorState.BACKGROUND, quota)
        return torch.cat([objects, background])

    def _hardest(self, hardness: Tensor, boxes: Tensor, among: Tensor, count: int) -> Tensor:
        ranked = among.nonzero()[:, 0]
        ranked = ranked[hardness[ranked].argsort(descending=True, stable=True)]
        if self.nms_iou is None:
            return ranked[:count]
        # NMS is quadratic, and whether an anchor survives depends only on harder ones.
        looked_at = 4 * count
        while True:
            top = ranked[:looked_at]
            kept = top[torchvision.ops.nms(boxes[top], hardness[top], self.nms_iou)]
            if len(kept) >= count or looked_at >= len(ranked):
                return kept[:count]
            looked_at *= 2


def _image_rows(maps: Sequence[Tensor], image: int, width: int) -> Tensor:
    return torch.cat([level[image].permute(1, 2, 0).reshape(-1, width) for level in maps]).float()
