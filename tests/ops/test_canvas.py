import pytest
import torch
from torch import nn

from retina_plugin.ops.fast.canvas import Canvas


@pytest.mark.parametrize(
    'sizes', [[(5, 7)], [(20, 28), (10, 14), (5, 7), (3, 4), (2, 2)], [(4, 4), *[(1, 1)] * 4]]
)
def test_each_level_gets_what_it_would_alone(sizes):
    convs = [nn.Conv2d(3, 3, 3, padding=1), nn.Conv2d(3, 3, 3, padding=1), nn.Conv2d(3, 2, 3, 1, 1)]
    tower = nn.Sequential(convs[0], nn.ReLU(), convs[1], nn.ReLU(), convs[2])
    levels = [torch.randn(2, 3, *size, requires_grad=True) for size in sizes]
    alone = torch.cat([tower(level).permute(0, 2, 3, 1).flatten(1) for level in levels], dim=1)

    canvas = Canvas(sizes, 2, torch.device('cpu'))
    packed = canvas.run(convs, canvas.pack(levels)).permute(0, 2, 3, 1).flatten(1)
    packed = packed[:, ~canvas.in_gap][:, canvas.source_anchor[~canvas.in_gap].argsort()]
    given = [*levels, *tower.parameters()]
    torch.testing.assert_close(
        *((out, torch.autograd.grad(out.square().sum(), given)) for out in (packed, alone))
    )
