import torch
from mmcv.cnn import build_norm_layer

import retina_plugin.models  # noqa: F401


def test_each_cell_is_normalised_over_its_own_channels():
    maps = torch.randn(2, 6, 3, 4) * 5 + 2
    variance, mean = torch.var_mean(maps, dim=1, correction=0, keepdim=True)
    _, norm = build_norm_layer(dict(type='CellNorm'), 6)
    torch.testing.assert_close(norm(maps), (maps - mean) / (variance + 1e-5).sqrt())
