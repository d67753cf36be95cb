"""`TorchvisionAnchors`: the anchors that torchvision's RetinaNet was trained with."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models.task_modules import AnchorGenerator
from mmdet.registry import TASK_UTILS
from torch import Tensor


@TASK_UTILS.register_module()
class TorchvisionAnchors(AnchorGenerator):
    """`AnchorGenerator` with torchvision's three roundings.

    Sizes are cut to whole pixels, corners are rounded, and a level's stride is the padded image's
    size divided by the level's size, rounded down. So at 800 px the top level's stride is 114, and
    not 128.
    """

    def gen_single_level_base_anchors(
        self, base_size: float, scales: Tensor, ratios: Tensor, center: Any = None
    ) -> Tensor:
        sizes = (base_size * scales).floor()
        anchors = super().gen_single_level_base_anchors(
            base_size=1, scales=sizes, ratios=ratios, center=center
        )
        return anchors.round()

    def strides_at(self, sizes: Sequence[Sequence[Any]]) -> list[tuple[Any, Any]]:
        """Each level's (x, y) stride, from the levels' (H, W). Sizes may be symbolic or traced."""
        finest_rows, finest_columns = sizes[0]
        stride_x, stride_y = self.strides[0]
        height = finest_rows * stride_y
        width = finest_columns * stride_x
        return [(width // columns, height // rows) for rows, columns in sizes]

    def grid_priors(
        self,
        featmap_sizes: Sequence[Sequence[int]],
        dtype: torch.dtype = torch.float32,
        device: Any = 'cuda',
    ) -> list[Tensor]:
        """Each level's (H * W * A, 4) xyxy anchors."""
        grid = copy.copy(self)
        grid.strides = self.strides_at(featmap_sizes)
        return AnchorGenerator.grid_priors(grid, featmap_sizes, dtype, device)
