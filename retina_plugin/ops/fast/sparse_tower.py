"""A stack of 3x3 convs with ReLUs between them, evaluated only where its output is read."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# A layer runs dense when more than this share of its cells is needed. Gathering neighbours holds
# nine copies of a cell, so beyond it the sparse layer stops saving time and costs memory.
CROWDED = 0.25


def _dilate(mask: Tensor) -> Tensor:
    """Grow a (B, H, W) mask by one cell in every direction."""
    mask = F.pad(mask, (1, 1, 1, 1))
    mask = mask[:, :-2] | mask[:, 1:-1] | mask[:, 2:]
    return mask[:, :, :-2] | mask[:, :, 1:-1] | mask[:, :, 2:]


def _neighbours(rows: Tensor, held: Tensor, wanted: Tensor) -> Tensor:
    """(wanted cells, 9 * C) patches, from the (held cells, C) rows that the mask `held` places."""
    place = torch.full(held.shape, len(rows), device=rows.device)
    place[held] = torch.arange(len(rows), device=rows.device)
    # Beyond the edge lies one extra row of zeros: the conv's padding.
    windows = F.pad(place, (1, 1, 1, 1), value=len(rows)).unfold(1, 3, 1).unfold(2, 3, 1)
    patches = F.pad(rows, (0, 0, 0, 1)).index_select(0, windows[wanted].view(-1))
    return patches.view(-1, 9 * rows.shape[1])


def sparse_tower(
    convs: Sequence[nn.Conv2d], features: Sequence[Tensor], masks: Sequence[Tensor]
) -> list[Tensor]:
    """Run the tower on each level.

    With empty masks, every weight and feature still gets a gradient of zero, as DDP needs.

    Args:
        convs: 3x3, with stride 1 and zero padding 1. A ReLU follows each but the last.
        features: (B, C, H, W) for each level.
        masks: (B, H, W) bool for each level: the cells whose output will be read.

    Returns:
        (B, C_out, H, W) for each level, equal to the dense output on the mask and unspecified
        elsewhere.
    """
    matrices = [conv.weight.permute(0, 2, 3, 1).flatten(1) for conv in convs]
    outputs = []
    for x, mask in zip(features, masks):
        # needed[i] is what layer i reads, and needed[i + 1] is what it must write.
        needed = [mask]
        for _ in convs:
            needed.insert(0, _dilate(needed[0]))
        # The masks shrink with depth, so the crowded layers are the first ones.
        dense = sum(int(cells.sum()) > CROWDED * mask.numel() for cells in needed[1:])
        for layer in range(dense):
            x = convs[layer](x)
            x = x.relu_() if layer < len(convs) - 1 else x
        if dense < len(convs):
            rows = x.permute(0, 2, 3, 1)[needed[dense]]
            for layer in range(dense, len(convs)):
                patches = _neighbours(rows, needed[layer], needed[layer + 1])
                rows = F.linear(patches, matrices[layer], convs[layer].bias)
                rows = rows.relu() if layer < len(convs) - 1 else rows
            x = rows.new_zeros(*mask.shape, rows.shape[1]).index_put_((mask,), rows)
            x = x.permute(0, 3, 1, 2)
        outputs.append(x)
    return outputs
