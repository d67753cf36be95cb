"""The head's `voting` setting: runs `ops/extra/voting.py`, and re-encodes the result as maps."""

from collections.abc import Sequence

from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

from retina_plugin.models.targets.protocol import Head
from retina_plugin.ops.extra.voting import vote
from retina_plugin.ops.fast.constants import widen
from retina_plugin.ops.layout import as_rows


def outputs_after_vote(
    head: Head, logits: Sequence[Tensor], deltas: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """The float32 logits and deltas that decode to the scores and boxes that anchors vote for."""
    grid = head.anchor_cache.grid(logits)
    coder = head.bbox_coder
    batch_size = len(logits[0])
    anchors = [level.repeat(batch_size, 1) for level in grid.anchors.boxes.split(grid.counts)]
    logit_rows = [widen(as_rows(level.detach(), head.num_classes)) for level in logits]
    delta_rows = [widen(as_rows(level.detach(), 4)) for level in deltas]
    boxes = []
    for level_anchors, level_deltas in zip(anchors, delta_rows):
        boxes.append(get_box_tensor(coder.decode(level_anchors, level_deltas)))

    voted_logits, voted_boxes = vote(
        [level.unflatten(0, (batch_size, -1)) for level in logit_rows],
        [level.unflatten(0, (batch_size, -1)) for level in boxes],
        grid.sizes,
    )

    logit_maps = []
    delta_maps = []
    for level, size in enumerate(grid.sizes):
        # Only the change is encoded, as a coder's `encode` need not quite undo its `decode`.
        before = coder.encode(anchors[level], boxes[level])
        after = coder.encode(anchors[level], voted_boxes[level].flatten(0, 1))
        logit_maps.append(_as_map(voted_logits[level], batch_size, size))
        voted_deltas = delta_rows[level] + after - before
        delta_maps.append(_as_map(voted_deltas, batch_size, size))
    return logit_maps, delta_maps


def _as_map(rows: Tensor, batch_size: int, size: Sequence[int]) -> Tensor:
    """A row of K values for each anchor, as a (B, A * K, H, W) map."""
    height, width = size
    by_cell = rows.reshape(batch_size, height, width, -1)  # (B, H, W, A * K)
    return by_cell.permute(0, 3, 1, 2)
