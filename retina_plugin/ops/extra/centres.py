"""What adaptive and task-aligned matching share: both go by where an anchor's centre lies."""

import torch
from torch import Tensor

from retina_plugin.ops.boxes import Anchors, PaddedBoxes
from retina_plugin.ops.matching import AnchorState
from retina_plugin.ops.overlaps import BOTTOM_RIGHT, NO_BOX, TOP_LEFT, centres_of

_MARGIN = 0.01  # Pixels by which a centre must be within a box, as in MMDetection.


def contains(boxes: Tensor, points: Tensor) -> Tensor:
    """Whether (5, ...) boxes from `as_columns` contain (2, ...) points. The two are broadcast."""
    to_nearer_edges = torch.minimum(points - boxes[TOP_LEFT], boxes[BOTTOM_RIGHT] - points)
    return to_nearer_edges.amin(dim=0) > _MARGIN


def contains_centres(boxes: Tensor, anchors: Anchors) -> Tensor:
    """For (5, B, M, 1) boxes, the (B, M, N) mask of the anchors whose centre is in each box."""
    return contains(boxes, anchors.centres[:, None, None, :])


def squared_distances(boxes: Tensor, anchors: Anchors) -> Tensor:
    """For (5, B, M, 1) boxes, the (B, M, N) squared distances from centre to centre."""
    offsets = anchors.centres[:, None, None, :] - centres_of(boxes)
    return offsets.square_().sum(dim=0)


def states_by_centre(
    anchors: Anchors, box: Tensor, regions: PaddedBoxes | None, excluded: Tensor | None
) -> Tensor:
    """The anchors' (B, N) states, from each one's box index or NO_BOX. A later rule overrides."""
    state = torch.full_like(box, AnchorState.BACKGROUND, dtype=torch.int8)
    if regions is not None:
        for chunk in regions.chunks(len(anchors)):
            in_region = contains_centres(chunk.columns, anchors).any(dim=1)
            state[chunk.images].masked_fill_(in_region, AnchorState.IGNORE)
    state.masked_fill_(box != NO_BOX, AnchorState.OBJECT)
    if excluded is not None:
        state.masked_fill_(excluded, AnchorState.IGNORE)
    return state


def overwrite_where(values: Tensor, new_values: Tensor, mask: Tensor) -> None:
    """`values[mask] = new_values[mask]`, with no wait for a GPU."""
    torch.where(mask, new_values, values, out=values)
