import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from helpers.waiting import reads
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from retina_plugin.engine.muon import ConvMuon, orthogonalised
from retina_plugin.ops.fast.paths import gpu_path


def by_svd(matrix):
    """Muon's polynomial, applied five times to each singular value, in float64."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values @ right).float()


@pytest.mark.parametrize('size', [1e-8, 1, 1e6])
def test_wide_tall_and_low_rank_matrices(size):
    low_rank = torch.randn(1, 32, 3) @ torch.randn(1, 3, 90)
    stacks = [size * each for each in (torch.randn(2, 32, 200), torch.randn(1, 32, 9), low_rank)]
    for stack, result in zip(stacks, orthogonalised(stacks)):
        expected = torch.stack([*map(by_svd, stack)])
        assert (result - expected).norm() < 0.02 * expected.norm()
    assert not orthogonalised([torch.zeros(1, 32, 40)])[0].any()


@pytest.mark.parametrize('layout', [torch.contiguous_format, torch.channels_last])
def test_a_layer_steps_by_blocks_with_nesterovs_momentum(layout):
    weight = nn.Parameter(torch.zeros(64, 8, 3, 3).contiguous(memory_format=layout))
    optimiser = ConvMuon([weight], lr=0.1, weight_decay=0, gain=0.5, block=48)
    velocity, expected = 0, torch.zeros(2, 32, 72)
    for _ in range(3):
        weight.grad = torch.randn_like(weight)
        optimiser.step()
        grad = weight.grad.reshape(2, 32, 72)
        velocity = 0.9 * velocity + grad
        expected -= 0.05 * 72**0.5 * torch.stack([*map(by_svd, grad + 0.9 * velocity)])
    torch.testing.assert_close(weight.detach().reshape(2, 32, 72), expected, atol=1e-3, rtol=0)


def test_the_rest_take_adamws_step_also_after_resuming():
    ours, x = nn.Sequential(nn.Linear(40, 8), nn.LayerNorm(8)), torch.randn(5, 40)
    theirs = copy.deepcopy(ours)
    adamw, state = torch.optim.AdamW(theirs.parameters(), 0.01, weight_decay=0.05), None
    for _ in range(4):
        muon = ConvMuon(ours.parameters(), 0.01)
        muon.load_state_dict(state or muon.state_dict())
        for model, optimiser in ((ours, muon), (theirs, adamw)):
            optimiser.zero_grad()
            model(x).sin().sum().backward()
            optimiser.step()
        state = muon.state_dict()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=0)


def network(device='cpu'):
    convs = (nn.Conv2d(8, 32, 3), nn.Conv2d(32, 64, 1), nn.Conv2d(8, 64, 3), nn.Conv2d(32, 32, 1))
    return nn.Sequential(*convs).to(device, memory_format=torch.channels_last)


def give_grads(model, seed, factor=1.0):
    draw = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.grad = torch.empty_like(weight).copy_(
            factor * torch.randn(weight.shape, generator=draw)
        )


@pytest.mark.parametrize('device', ['cpu', pytest.param('cuda', marks=pytest.mark.gpu)])
def test_layers_step_together_as_alone_and_a_skipped_step_leaves_no_trace(device):
    together = network(device)
    alone = copy.deepcopy(together).cpu()
    ours = ConvMuon(together.parameters(), 0.01, weight_decay=1, block=32)
    each = [ConvMuon([weight], 0.01, weight_decay=1, block=32) for weight in alone.parameters()]
    for seed in range(3):
        for skips, factor in ((1.0, torch.nan), (0.0, 1.0)):
            give_grads(together, seed, factor)
            ours.found_inf = torch.tensor(skips, device=device)
            with reads() as found:
                ours.step()
            assert not found
        give_grads(alone, seed)
        for optimiser in each:
            optimiser.step()
    torch.testing.assert_close(together.cpu().state_dict(), alone.state_dict(), atol=1e-4, rtol=0)


def test_state_in_another_layout_and_with_a_plain_count_gives_the_same_step():
    first = network()
    muon = ConvMuon(first.parameters())
    give_grads(first, 0)
    muon.step()
    second = copy.deepcopy(first).to(memory_format=torch.contiguous_format)
    saved, resumed = copy.deepcopy(muon.state_dict()), ConvMuon(second.parameters())
    for state in saved['state'].values():
        state.update({'count': 1} if 'count' in state else {})  # As release 0.2 saved it.
    resumed.load_state_dict(saved)
    for model, optimiser in ((first, muon), (second, resumed)):
        give_grads(model, 1)
        optimiser.step()
    torch.testing.assert_close(second.state_dict(), first.state_dict(), atol=1e-5, rtol=0)


class TF32(TorchDispatchMode):
    """Rounds a matrix product's two factors to ten bits, as tensor cores do."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ('bmm', 'baddbmm'):
            rounded = ((x.view(torch.int32) + 0x1000 & ~0x1FFF).view(x.dtype) for x in args[-2:])
            args = *args[:-2], *rounded
        return func(*args, **kwargs or {})


@pytest.mark.parametrize('device', ['cpu', pytest.param('cuda', marks=pytest.mark.gpu)])
@pytest.mark.parametrize('decay', [0.0, 0.5, 0.9, 1.0])  # Of the singular values. 0 is rank 1.
def test_tf32_does_not_lengthen_a_step(request, device, decay):
    allow = partial(setattr, torch.backends.cuda.matmul, 'allow_tf32')
    request.addfinalizer(partial(allow, torch.backends.cuda.matmul.allow_tf32))
    allow(True)
    stack = torch.randn(4, 128, 128) * decay ** torch.arange(128) @ torch.randn(4, 128, 576)
    with gpu_path(), TF32() if device == 'cpu' else nullcontext():
        (result,) = orthogonalised([stack.to(device)])
    for found, wanted in zip(result.cpu(), map(by_svd, stack)):
        assert torch.linalg.matrix_norm(found, 2) < 1.25
        assert found.norm() / wanted.norm() == pytest.approx(1, abs=0.05)
