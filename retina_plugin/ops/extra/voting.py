"""Letting nearby anchors vote on each one's box and scores, before NMS.

Several anchors learn each object, and their errors partly cancel. Box voting (Gidaris and
Komodakis, 2015) averages them after NMS, comparing all pairs of boxes. Here only an anchor's
neighbours vote on it. So the work is linear, no threshold or cap changes the result, and the vote
can be exported.
"""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# A vote's weight is its score times IoU to this power, so a box on another object hardly counts.
_IOU_POWER = 6
# An anchor's support n is the weight of all its votes, divided by the weight of its own vote.
# Its scores are multiplied by n / (n + _SUPPORT_FOR_HALF_SCORE).
_SUPPORT_FOR_HALF_SCORE = 2.0
# The odds are then multiplied by this, which leaves a typical object's score about unchanged.
_ODDS_GAIN = 1.75
# Added to a voter's score, because ONNX runtimes compute a sigmoid inexactly near 0.
_SCORE_OFFSET = 1e-3
_VOTERS_PER_LEVEL = 9  # 3 x 3 cells. With the levels above and below, an anchor has 27 voters.

# A ballot is five values along the first axis: x1, y1, x2, y2 and the anchor's best score.
_BOX = slice(0, 4)
_SCORE = 4


def vote(
    logits: Sequence[Tensor], boxes: Sequence[Tensor], sizes: Sequence[Sequence[int]]
) -> tuple[list[Tensor], list[Tensor]]:
    """Each level's (B, H * W * A, C) logits and (B, H * W * A, 4) xyxy boxes, after the vote.

    An anchor's voters are the anchors of the same shape in the 3 x 3 cells around it, on its own
    level and on the levels above and below. A voter's weight is its best score times IoU^6 with the
    anchor's box. The anchor's box becomes the weighted mean of the voters' boxes.

    If all the votes weigh n times as much as the anchor's own, the anchor's scores are multiplied
    by n / (n + 2), and their odds then by 1.75.

    Args:
        sizes: Each level's (H, W).
    """
    all_logits = torch.cat(list(logits), dim=1)
    all_boxes = torch.cat(list(boxes), dim=1)
    voter_cells = _voter_cells(sizes, all_logits.device)
    batch_size = all_boxes.shape[0]
    cell_count = voter_cells.shape[1]

    best_scores = all_logits.amax(dim=2, keepdim=True).sigmoid() + _SCORE_OFFSET
    ballots = torch.cat([all_boxes, best_scores], dim=2)
    ballots = ballots.reshape(batch_size, cell_count, -1, 5)  # (B, cells, A, 5)
    ballots = ballots.permute(3, 0, 2, 1)  # (5, B, A, cells)
    own = ballots[:, :, :, None]  # (5, B, A, 1, cells)
    # A new cell 0 stands for "nobody". Its ballot is all zeros, so it has no weight.
    with_blank = F.pad(ballots, (1, 0))
    voters = with_blank[..., voter_cells]  # (5, B, A, 27, cells)

    closeness = _iou(own, voters) ** _IOU_POWER
    weights = closeness * voters[_SCORE]  # (B, A, 27, cells)
    own_weight = ballots[_SCORE]
    # A box with no area has no IoU with itself, but it still has its own vote.
    total_weight = torch.maximum(weights.sum(dim=2), own_weight)
    weighted_offsets = (voters[_BOX] - own[_BOX]) * weights  # (4, B, A, 27, cells)
    shifts = weighted_offsets.sum(dim=3) / total_weight  # (4, B, A, cells)
    shifts = shifts.permute(1, 3, 2, 0)  # (B, cells, A, 4)
    voted_boxes = all_boxes + shifts.flatten(1, 2)

    support = total_weight / own_weight  # (B, A, cells)
    support = support.transpose(1, 2).flatten(1)  # (B, cells * A)
    voted_logits = _rescored(all_logits, support[..., None])

    counts = [level.shape[1] for level in logits]
    bounds = itertools.accumulate(counts, initial=0)
    levels = [slice(start, stop) for start, stop in itertools.pairwise(bounds)]
    logits_by_level = [voted_logits[:, level] for level in levels]
    boxes_by_level = [voted_boxes[:, level] for level in levels]
    return logits_by_level, boxes_by_level


def _rescored(logits: Tensor, support: Tensor) -> Tensor:
    """The logits after the scores are multiplied by a share that grows with `support`.

    The odds of share * sigmoid(x) are share / (1 - share + exp(-x)). Their logarithm is taken in
    a form that overflows at neither end.
    """
    whole = support + _SUPPORT_FOR_HALF_SCORE
    log_share = (support / whole).log()
    log_remainder = (_SUPPORT_FOR_HALF_SCORE / whole).log()  # log(1 - share)
    # With remainder = 1 - share, the odds are (share / remainder) / (1 + exp(-x) / remainder).
    log_numerator = log_share - log_remainder
    log_denominator = F.softplus(-logits - log_remainder)  # softplus(z) = log(1 + exp(z))
    log_odds = log_numerator - log_denominator
    return log_odds + math.log(_ODDS_GAIN)


def _voter_cells(sizes: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """(27, cells): the cells that vote on each cell.

    Cells are numbered from 1, through all levels. 0 marks a voter that does not exist.
    """
    cell_counts = [height * width for height, width in sizes]
    first_cells = list(itertools.accumulate(cell_counts, initial=1))
    by_level = []
    for level, size in enumerate(sizes):
        lowest = max(level - 1, 0)
        highest = min(level + 1, len(sizes) - 1)
        neighbours = range(lowest, highest + 1)  # This includes the level itself.
        cells = torch.cat(
            [_cells_around(size, sizes[other], first_cells[other], device) for other in neighbours]
        )
        # The pyramid's top and bottom levels have one neighbouring level fewer.
        missing = _VOTERS_PER_LEVEL * (3 - len(neighbours))
        by_level.append(F.pad(cells, (0, 0, 0, missing)))
    return torch.cat(by_level, dim=1)


def _cells_around(
    size: Sequence[int], other_size: Sequence[int], first_cell: int, device: torch.device
) -> Tensor:
    """(9, H * W): for each cell of a level, the 3 x 3 cells around that place on another level."""
    height, width = size
    other_height, other_width = other_size
    rows, has_row = _three_around(height, other_height, device)
    columns, has_column = _three_around(width, other_width, device)
    row_starts = first_cell + rows * other_width
    # Both lines broadcast (3, 1, H, 1) against (1, 3, 1, W).
    cells = row_starts[:, None, :, None] + columns[None, :, None, :]
    exists = has_row[:, None, :, None] * has_column[None, :, None, :]
    cells = cells * exists
    return cells.reshape(_VOTERS_PER_LEVEL, -1)


def _three_around(length: int, other_length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Along one axis, the three indices on the other level that surround each index of this one.

    Returns:
        The (3, length) indices, and a tensor that is 1 where an index is in range and else 0.
    """
    scaled = torch.arange(length, device=device) * other_length
    same_place = torch.div(scaled, length, rounding_mode='trunc')
    offsets = torch.tensor([[-1], [0], [1]], device=device)  # (3, 1)
    indices = same_place[None, :] + offsets
    exists = (indices >= 0) & (indices < other_length)
    return indices, exists.long()


def _iou(first: Tensor, second: Tensor) -> Tensor:
    """The IoU of boxes whose x1, y1, x2 and y2 lie along the first axis."""
    first_size = (first[2:4] - first[:2]).clamp(min=1e-3)

    def relative_area(top_left: Tensor, bottom_right: Tensor) -> Tensor:
        """An area divided by the first box's area. An area in pixels would overflow float16."""
        size = (bottom_right - top_left).clamp(min=0) / first_size
        return size[0] * size[1]

    inner_top_left = torch.maximum(first[:2], second[:2])
    inner_bottom_right = torch.minimum(first[2:4], second[2:4])
    intersection = relative_area(inner_top_left, inner_bottom_right)
    union = 1 + relative_area(second[:2], second[2:4]) - intersection
    return intersection / union
