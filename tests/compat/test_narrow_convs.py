import copy

import torch
from torch import nn

from retina_plugin.compat.narrow_convs import make_safe


def test_channels_last_gives_the_plain_layouts_gradients():
    plain, x = nn.Sequential(nn.Conv2d(4, 8, 1, stride=2)), torch.randn(4, 4, 81, 80)
    safe = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    make_safe(safe)
    for _ in range(6):  # Unprotected, a few passes crash the process.
        ours = safe(x.contiguous(memory_format=torch.channels_last)).square().mean()
        torch.testing.assert_close(
            torch.autograd.grad(ours, [*safe.parameters()]),
            torch.autograd.grad(plain(x).square().mean(), [*plain.parameters()]),
        )
    assert safe.state_dict().keys() == plain.state_dict().keys()
