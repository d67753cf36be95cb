import pytest
import torch
from helpers.heads import assert_same, make_head, outcome, samples
from torch import nn

from retina_plugin.errors import UserError
from retina_plugin.ops.fast.sampled_backward import sampled_tower


def test_the_output_is_exact_and_the_gradient_is_right_on_average():
    convs = [nn.Conv2d(2, 2, 3, padding=1), nn.Conv2d(2, 3, 3, padding=1)]
    tower = nn.Sequential(convs[0], nn.ReLU(), convs[1])
    levels = [torch.randn(1, 2, side, side, requires_grad=True) for side in (8, 4)]
    slopes = [torch.rand(1, 3, side, side) ** 4 for side in (8, 4)]

    def gradient(outputs):
        grads = torch.autograd.grad(outputs, [*levels, *tower.parameters()], slopes)
        return torch.cat([grad.flatten() for grad in grads])

    torch.testing.assert_close(sampled_tower(convs, levels, 20), [*map(tower, levels)])
    exact = gradient([*map(tower, levels)])
    drawn = torch.stack([gradient(sampled_tower(convs, levels, 20)) for _ in range(200)])
    one, mean = ((each - exact).norm() / exact.norm() for each in (drawn[0], drawn.mean(dim=0)))
    assert one > 0.1 and mean < 0.04


def test_with_every_cell_drawn_the_head_is_exact():
    few, every, plain = (
        outcome(make_head(sampled_backward=n), samples()) for n in (4, 10**9, None)
    )
    assert_same(every, plain)
    assert_same(few[0], plain[0])
    assert not torch.allclose(few[1][0], plain[1][0], rtol=0.01)


@pytest.mark.parametrize(
    'settings',
    [dict(sampled_backward=0), dict(sampled_backward=64, norm_cfg=dict(type='GN', num_groups=2))],
)
def test_it_is_refused_where_it_could_do_nothing(settings):
    with pytest.raises(UserError, match='sampled_backward'):
        make_head(**settings)
