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


def test_bfloat16_on_one_cell_gives_the_right_gradient():
    model, x = nn.Module(), torch.randn(4, 96, 1, 1).to(memory_format=torch.channels_last)
    model.neck = conv = nn.Conv2d(96, 96, 3, 2, 1, bias=False).to(memory_format=torch.channels_last)
    make_safe(model)
    expected = torch.zeros(96, 96, 3, 3)
    expected[:, :, 1, 1] = x.bfloat16().float().sum(dim=0).flatten()  # Only the centre tap sees it.
    for _ in range(10):
        with torch.autocast('cpu', torch.bfloat16):
            total = conv(x.bfloat16()).sum()
        torch.testing.assert_close(torch.autograd.grad(total, conv.weight)[0], expected)
