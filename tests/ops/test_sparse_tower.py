import pytest
import torch
from torch import nn

from retina_plugin.ops.fast.sparse_tower import sparse_tower


@pytest.mark.parametrize('share', [0, 0.003, 0.03, 0.1, 1])
@pytest.mark.parametrize('depth', [1, 5])
def test_equals_the_dense_tower_on_the_mask(share, depth):
    convs = [nn.Conv2d(3, 3, 3, padding=1).double() for _ in range(depth)]
    dense = nn.Sequential(*[layer for conv in convs for layer in (conv, nn.ReLU())][:-1])
    levels = [torch.randn(2, 3, *size).double().requires_grad_() for size in ((40, 51), (1, 1))]
    masks = [torch.rand(2, *level.shape[2:]) < share for level in levels]
    masks[0][0, 0, 0] = masks[0][1, -1, -1] = share > 0

    def outcome(outputs):
        read = torch.cat([out.permute(0, 2, 3, 1)[mask] for out, mask in zip(outputs, masks)])
        return read, torch.autograd.grad(read.sin().sum(), [*levels, *dense.parameters()])

    torch.testing.assert_close(
        outcome(sparse_tower(convs, levels, masks)), outcome([dense(level) for level in levels])
    )


@pytest.mark.parametrize(('share', 'dense_calls'), [(0.001, 0), (0.9, 2)])
def test_runs_dense_only_when_crowded(share, dense_calls):
    convs, calls = [nn.Conv2d(2, 2, 3, padding=1) for _ in range(2)], []
    for conv in convs:
        conv.register_forward_hook(lambda *_: calls.append(1))
    sparse_tower(convs, [torch.randn(1, 2, 64, 64)], [torch.rand(1, 64, 64) < share])
    assert len(calls) == dense_calls
