from types import SimpleNamespace

import pytest
import torch
from mmengine.hooks import EMAHook
from mmengine.model import ExponentialMovingAverage
from torch import nn

from retina_plugin.benchmarking.operations import Operations
from retina_plugin.engine.hooks.ema import BatchedEMAHook
from retina_plugin.ops.fast.paths import gpu_path


class Clamped(ExponentialMovingAverage):
    def avg_func(self, averaged, source, steps):
        averaged.copy_(source.clamp(max=0))


def averaged(settings, model, device='cpu'):
    """Stock's average and ours after seven steps, and the operations of their last."""
    hooks, counts = (EMAHook(**settings), BatchedEMAHook(**settings)), {}
    runner = SimpleNamespace(model=model.to(device), epoch=0)
    with gpu_path():
        for hook in hooks:
            hook.before_run(runner)
    for runner.iter in range(7):
        for value in model.state_dict().values():
            value.copy_(torch.randn(value.shape) * 9)
        for hook in hooks:
            with Operations() as counts[hook]:
                hook.after_train_iter(runner, 0)
    return [hook.ema_model.state_dict() for hook in hooks], [c.counts for c in counts.values()]


def layers():
    return nn.Sequential(*(part for _ in range(9) for part in (nn.Linear(3, 3), nn.BatchNorm1d(3))))


@pytest.mark.parametrize('device', ['cpu', pytest.param('cuda', marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    'settings',
    [
        dict(momentum=0.1, begin_iter=3),
        dict(ema_type='ExpMomentumEMA', gamma=3, update_buffers=True),
        dict(ema_type='MomentumAnnealingEMA', gamma=2, interval=2),
        dict(ema_type='StochasticWeightAverage'),
    ],
)
def test_it_has_stocks_numbers_in_few_operations(settings, device):
    (stock, ours), (many, few) = averaged(settings, layers(), device)
    torch.testing.assert_close(ours, stock, rtol=0, atol=0 if device == 'cpu' else 1e-5)
    assert few.total() < 15 and many.total() > 60


def test_an_average_of_the_users_own_goes_stocks_way():
    (stock, ours), _ = averaged(dict(ema_type=Clamped), layers())
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)
