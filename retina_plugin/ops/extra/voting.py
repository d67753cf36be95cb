"""Letting nearby anchors vote on each one's box and scores, before NMS.

Several anchors learn each object, and their errors partly cancel. Box voting (Gidaris and
Komodakis, 2015) uses that after NMS, among all pairs. Here an anchor hears only from its
neighbours, so the work is linear, no threshold or cap changes the result, and it can be exported.
"""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_IOU_POWER = 6  # In a vote's weight. A box on the next object then counts for next to nothing.
_VOTES_AGAINST = 2.0  # How many votes of an anchor's own weight stand against it.
_ODDS_GAIN = 1.75  # Gives back what those take from an object with the usual support.
_SCORE_FLOOR = 1e-3  # Added to a voter's score, as runtimes round a sigmoid roughly near 0.
_VOTERS_PER_LEVEL = 9

# A ballot is five values along the first axis: x1, y1, x2, y2 and the anchor's best score.
_BOX = slice(0, 4)
_SCORE = 4


def vote(
    logits: Sequence[Tensor], boxes: Sequence[Tensor], sizes: Sequence[Sequence[int]]
) -> tuple[list[Tensor], list[Tensor]]:
    """Each level's (B, H * W * A, C) logits and (B, H * W * A, 4) xyxy boxes, after the vote.

    An anchor's voters are those of its shape in 3 x 3 cells around it, on its own level and the two
    next to it. Each weighs its best score times IoU^6 with the anchor's box, which becomes their
    mean. If they weigh n times as much as the anchor alone, its scores are multiplied by
    n / (n + 2), and their odds then by 1.75.

    Args:
        sizes: Each level's (H, W).
    """
    all_logits = torch.cat(list(logits), dim=1)
    all_boxes = torch.cat(list(boxes), dim=1)
    voter_cells = _voter_cells(sizes, all_logits.device)
    batch_size = all_boxes.shape[0]
    cell_count = voter_cells.shape[1]

    best_scores = all_logits.amax(dim=2, keepdim=True).sigmoid() + _SCORE_FLOOR
    ballots = torch.cat([all_boxes, best_scores], dim=2)
    ballots = ballots.reshape(batch_size, cell_count, -1, 5).permute(3, 0, 2, 1)  # (5, B, A, cells)
    own = ballots[:, :, :, None]  # (5, B, A, 1, cells)
    voters = F.pad(ballots, (1, 0))[..., voter_cells]  # (5, B, A, 27, cells)

    weights = _iou(own, voters) ** _IOU_POWER * voters[_SCORE]
    own_weight = ballots[_SCORE]
    # A box with no area has no IoU with itself, but it still has its own vote.
    total_weight = torch.maximum(weights.sum(dim=2), own_weight)
    shifts = ((voters[_BOX] - own[_BOX]) * weights).sum(dim=3) / total_weight
    voted_boxes = all_boxes + shifts.permute(1, 3, 2, 0).flatten(1, 2)

    support = (total_weight / own_weight).transpose(1, 2).flatten(1)
    voted_logits = _rescored(all_logits, support[..., None])

    counts = [level.shape[1] for level in logits]
    bounds = itertools.accumulate(counts, initial=0)
    levels = [slice(start, stop) for start, stop in itertools.pairwise(bounds)]
    return [voted_logits[:, level] for level in levels], [voted_boxes[:, level] for level in levels]


def _rescored(logits: Tensor, support: Tensor) -> Tensor:
    """The logits after the scores are multiplied by a share that grows with `support`.

    The odds of share * sigmoid(x) are share / (1 - share + exp(-x)). Their logarithm is taken in
    a form that overflows at neither end.
    """
    log_share = (support / (support + _VOTES_AGAINST)).log()
    log_remainder = (_VOTES_AGAINST / (support + _VOTES_AGAINST)).log()
    log_odds = log_share - log_remainder - F.softplus(-logits - log_remainder)
    return log_odds + math.log(_ODDS_GAIN)


def _voter_cells(sizes: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """(27, cells): each cell's voters among all levels' cells, counted from 1. 0 is nobody."""
    cell_counts = [height * width for height, width in sizes]
    first_cells = list(itertools.accumulate(cell_counts, initial=1))
    by_level = []
    for level, size in enumerate(sizes):
        neighbours = range(max(level - 1, 0), min(level + 2, len(sizes)))
        cells = torch.cat(
            [_cells_around(size, sizes[other], first_cells[other], device) for other in neighbours]
        )
        missing = _VOTERS_PER_LEVEL * (3 - len(neighbours))  # At the pyramid's top and bottom.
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
    cells = row_starts[:, None, :, None] + columns[:, None]  # (3, 3, H, W)
    cells = cells * has_row[:, None, :, None] * has_column[:, None]
    return cells.reshape(_VOTERS_PER_LEVEL, -1)


def _three_around(length: int, other_length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Along one axis, (3, length) indices on the other level, and 1 for those that exist."""
    scaled = torch.arange(length, device=device) * other_length
    same_place = torch.div(scaled, length, rounding_mode='trunc')
    indices = same_place + torch.tensor([[-1], [0], [1]], device=device)
    exists = (indices >= 0) & (indices < other_length)
    return indices, exists.long()


def _iou(first: Tensor, second: Tensor) -> Tensor:
    """Of boxes whose x1, y1, x2 and y2 lie along the first axis."""
    first_size = (first[2:4] - first[:2]).clamp(min=1e-3)

    def relative_area(top_left: Tensor, bottom_right: Tensor) -> Tensor:
        """As a share of the first box's. In pixels it would overflow a runtime's float16."""
        size = (bottom_right - top_left).clamp(min=0) / first_size
        return size[0] * size[1]

    inner_top_left = torch.maximum(first[:2], second[:2])
    inner_bottom_right = torch.minimum(first[2:4], second[2:4])
    intersection = relative_area(inner_top_left, inner_bottom_right)
    union = 1 + relative_area(second[:2], second[2:4]) - intersection
    return intersection / union
