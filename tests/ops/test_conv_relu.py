"""The fused convolution against PyTorch's own operations, alone and in the main config."""

import pytest
import torch
import torch.nn.functional as F
from mmdet.registry import MODELS

from retina_plugin.benchmarking.synthetic import synthetic_batch
from retina_plugin.config.catalog import load_config
from retina_plugin.models.fast import subnets
from retina_plugin.ops.fast import conv_relu as fusing

DEVICES = ['cpu', pytest.param('cuda', marks=pytest.mark.gpu)]


@pytest.fixture
def fused_calls(monkeypatch, device):
    """A list that gains an entry at each call of a fused kernel. A CPU gets stand-ins for them."""
    calls = []

    def with_shortcut(x, weight, shortcut, alpha, bias, *geometry):
        return (F.conv2d(x, weight, bias, *geometry) + alpha * shortcut).relu()

    def without_shortcut(x, weight, bias, *geometry):
        return F.conv2d(x, weight, bias, *geometry).relu()

    def count(name, stand_in):
        kernel = getattr(torch, name) if device == 'cuda' else stand_in

        def counted(*arguments):
            calls.append(name)
            return kernel(*arguments)

        monkeypatch.setattr(torch, name, counted)

    count('cudnn_convolution_add_relu', with_shortcut)
    count('cudnn_convolution_relu', without_shortcut)
    if device == 'cpu':
        for module in (fusing, subnets):
            monkeypatch.setattr(module, 'is_fusable', lambda x: torch.is_autocast_enabled('cpu'))
    return calls


def relative_error(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


@pytest.mark.parametrize('device', DEVICES)
@pytest.mark.parametrize('has_shortcut', [False, True])
@pytest.mark.parametrize(
    ('settings', 'is_fused'),
    [
        (dict(kernel_size=1), True),
        (dict(kernel_size=3, padding=1, stride=2), True),
        (dict(kernel_size=3, padding=2, dilation=2), True),
        (dict(kernel_size=3, padding=1, groups=2), False),
        (dict(kernel_size=3, padding='same'), False),
        (dict(kernel_size=3, padding=1, padding_mode='reflect'), False),
    ],
)
def test_values_and_gradients_are_float64s(fused_calls, device, has_shortcut, settings, is_fused):
    conv = torch.nn.Conv2d(16, 24, **settings).to(device, memory_format=torch.channels_last)
    conv.half().double()  # These values are exact in float16.
    x = torch.randn(2, 16, 9, 11, device=device).half().double()
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    shortcut = torch.randn_like(conv(x)).half().double().requires_grad_()
    expected = (conv(x) + has_shortcut * shortcut).relu()
    inputs = [x, conv.weight, conv.bias] + [shortcut] * has_shortcut

    with torch.autocast(device, torch.float16):
        found = fusing.conv_relu(conv, *[given.half() for given in inputs])

    assert len(fused_calls) == is_fused
    assert relative_error(found, expected) < 2e-3
    gradients = [torch.autograd.grad(out.square().sum(), inputs) for out in (found, expected)]
    for gradient, expected_gradient in zip(*gradients):
        assert relative_error(gradient, expected_gradient) < 5e-3


@pytest.mark.parametrize('device', DEVICES)
def test_a_nan_gets_through(fused_calls, device):
    conv = torch.nn.Conv2d(16, 16, 1).to(device)
    x = torch.ones(1, 16, 4, 4, device=device).contiguous(memory_format=torch.channels_last)
    x[0, 0, 0, 0] = torch.nan
    with torch.autocast(device, torch.float16):
        found = fusing.conv_relu(conv, x, conv.weight, conv.bias)
    assert fused_calls and found[0, :, 0, 0].isnan().all()


@pytest.mark.parametrize('device', DEVICES)
def test_a_step_of_the_main_config_is_float32s(fused_calls, device):
    cfg = load_config('retinanet_r50_fpn_focal').model
    cfg.backbone.update(base_channels=8, init_cfg=None, zero_init_residual=False)
    cfg.neck.update(in_channels=[32, 64, 128, 256], out_channels=16)
    cfg.bbox_head.update(in_channels=16, feat_channels=16, num_classes=3)
    cfg.bbox_head.update(packed_levels=False, sparse_box_tower=False)
    model = MODELS.build(cfg).to(device).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    batch = model.data_preprocessor(synthetic_batch(2, (96, 128), 3, 3), training=True)

    def loss_and_gradient():
        loss, _ = model.parse_losses(model(**batch, mode='loss'))
        return loss, torch.cat([part.flatten() for part in torch.autograd.grad(loss, weights)])

    expected_loss, expected_gradient = loss_and_gradient()
    assert not fused_calls
    with torch.autocast(device, torch.float16):
        loss, gradient = loss_and_gradient()

    in_subnets = 2 * 4 * 5  # Two subnets of four hidden layers, on five levels.
    assert len(fused_calls) > in_subnets
    assert 'cudnn_convolution_add_relu' in fused_calls
    assert relative_error(loss, expected_loss) < 2e-3
    assert relative_error(gradient, expected_gradient) < 2e-2
