import pytest
import torch
from torch import nn

from retina_plugin.ops.fast.folding import fold


def layers(layout):
    convs = [nn.Conv2d(*shape, bias=False) for shape in ((6, 4, 3), (4, 10, 1), (10, 3, (1, 3)))]
    norms = [nn.BatchNorm2d(conv.out_channels).eval() for conv in convs]
    for norm in norms:
        for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            nn.init.uniform_(values, 0.2, 2)
    nn.init.zeros_(norms[1].weight)  # As a residual block starts.
    return nn.ModuleList(convs).to(memory_format=layout), nn.ModuleList(norms)


def folded(x, convs, norms):
    for weights in fold(convs, norms):
        x = torch.conv2d(x, *weights)
    return x


@pytest.mark.parametrize('layout', [torch.contiguous_format, torch.channels_last])
def test_values_and_two_derivatives_are_those_of_the_layers(layout):
    convs, norms = (each.double() for each in layers(layout))
    x, weights = torch.randn(2, 6, 7, 7).double(), [*convs.parameters(), *norms.parameters()]
    plain, results = nn.Sequential(*(each for pair in zip(convs, norms) for each in pair)), []
    for out in (folded(x, convs, norms), plain(x)):
        once = torch.autograd.grad(out.square().sum(), weights, retain_graph=True)
        first = torch.autograd.grad(out.square().sum(), weights, create_graph=True)
        second = torch.autograd.grad(sum(grad.square().sum() for grad in first), weights)
        results.append((out, once, first, second))
    torch.testing.assert_close(*results)
    assert [w.stride() for w, _ in fold(convs, norms)] == [conv.weight.stride() for conv in convs]


def test_autocast_has_nothing_left_to_cast():
    convs, norms = layers(torch.contiguous_format)
    wide = fold(convs, norms)
    with torch.autocast('cpu', torch.bfloat16):
        narrow = fold(convs, norms)
    assert all(each.dtype == torch.bfloat16 for pair in narrow for each in pair)
    grads = [torch.autograd.grad(each[0][0].sum(), norms[0].weight) for each in (wide, narrow)]
    torch.testing.assert_close(*grads)
