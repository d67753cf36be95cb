"""`CellNorm`, a `norm_cfg` for heads that train on small windows and predict on whole images."""

from mmengine.registry import MODELS
from torch import Tensor, nn


# In MMEngine's own registry, because that is where mmcv's ConvModule looks.
@MODELS.register_module()
class CellNorm(nn.LayerNorm):
    """Layer norm over each cell's channels.

    Group norm averages over the whole map, so a score depends on what else the image holds.
    """

    _abbr_ = 'ln'  # mmcv names the layer by this, so it appears in the state dict's keys.

    def forward(self, input: Tensor) -> Tensor:
        channels_last = input.permute(0, 2, 3, 1)  # (B, C, H, W) to (B, H, W, C)
        normalised = super().forward(channels_last)
        return normalised.permute(0, 3, 1, 2)  # (B, C, H, W)
