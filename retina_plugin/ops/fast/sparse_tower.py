"""A stack of 3x3 convs with ReLUs between them, evaluated only where its output is read."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# A layer runs as a normal conv when more than this share of its cells is needed. A sparse layer
# holds nine copies of each cell, so above this share it saves no time and costs memory.
CROWDED_SHARE = 0.25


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
    # Each (C_out, C_in, 3, 3) weight as a (C_out, 3 * 3 * C_in) matrix, in the order of `_patches`.
    matrices = [conv.weight.permute(0, 2, 3, 1).flatten(1) for conv in convs]
    return [_run_level(convs, matrices, x, mask) for x, mask in zip(features, masks)]


def _run_level(
    convs: Sequence[nn.Conv2d], matrices: Sequence[Tensor], x: Tensor, mask: Tensor
) -> Tensor:
    last_layer = len(convs) - 1
    # needed[i] masks the cells that layer i reads, and needed[i + 1] those that it must write.
    needed = [mask]
    for _ in convs:
        needed.insert(0, _dilate(needed[0]))

    # The masks shrink with depth, so the layers that run as normal convs are the first ones.
    dense_layers = sum(_is_crowded(cells) for cells in needed[1:])
    for layer in range(dense_layers):
        x = convs[layer](x)
        if layer == last_layer:
            return x
        x = x.relu_()

    by_cell = x.permute(0, 2, 3, 1)  # (B, H, W, C)
    rows = by_cell[needed[dense_layers]]  # (needed cells, C)
    for layer in range(dense_layers, len(convs)):
        patches = _patches(rows, needed[layer], needed[layer + 1])
        rows = F.linear(patches, matrices[layer], convs[layer].bias)
        if layer != last_layer:
            rows = rows.relu()
    batch_size, height, width = mask.shape
    output = rows.new_zeros(batch_size, height, width, rows.shape[1])
    output.index_put_((mask,), rows)
    return output.permute(0, 3, 1, 2)  # (B, C_out, H, W)


def _is_crowded(mask: Tensor) -> bool:
    return int(mask.sum()) > CROWDED_SHARE * mask.numel()


def _dilate(mask: Tensor) -> Tensor:
    """Grow a (B, H, W) mask by one cell in every direction."""
    mask = F.pad(mask, (1, 1, 1, 1))
    mask = mask[:, :-2] | mask[:, 1:-1] | mask[:, 2:]
    return mask[:, :, :-2] | mask[:, :, 1:-1] | mask[:, :, 2:]


def _patches(rows: Tensor, have: Tensor, want: Tensor) -> Tensor:
    """The (cells, 9 * C) patches around the cells of the mask `want`.

    Args:
        rows: (cells, C) values of the cells of the mask `have`.
    """
    zero_row = len(rows)  # One more row, which stands for the conv's padding.
    padded_rows = F.pad(rows, (0, 0, 0, 1))
    row_of_cell = torch.full(have.shape, zero_row, device=rows.device)
    row_of_cell[have] = torch.arange(len(rows), device=rows.device)
    row_of_cell = F.pad(row_of_cell, (1, 1, 1, 1), value=zero_row)
    windows = row_of_cell.unfold(1, 3, 1).unfold(2, 3, 1)  # (B, H, W, 3, 3)
    patches = padded_rows.index_select(0, windows[want].view(-1))
    return patches.view(-1, 9 * rows.shape[1])
