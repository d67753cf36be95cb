"""`CellNorm`, a `norm_cfg` for heads that train on small windows and predict on whole images."""

from mmengine.registry import MODELS
from torch import Tensor, nn


# In MMEngine's own registry, because that is where mmcv's ConvModule looks.
@MODELS.register_module()
class CellNorm(nn.LayerNorm):
    """Layer norm over each cell's channels.

    Group norm averages over the whole map, so a score depends on what else the image holds.
    """

    _abbr_ = 'ln'  # What mmcv calls the layer, and so its weights.

    def forward(self, input: Tensor) -> Tensor:
        channels_last = input.permute(0, 2, 3, 1)
        return super().forward(channels_last).permute(0, 3, 1, 2)
