import copy
from unittest import mock

import pytest
import torch
from mmdet.models import ResNet
from mmengine import MessageHub
from mmengine.optim import OptimWrapper, build_optim_wrapper
from torch import nn

from retina_plugin.compat.training import fastest_precision
from retina_plugin.config.catalog import load_config
from retina_plugin.config.flags import apply_amp
from retina_plugin.engine.optim import MAX_OVERFLOWS, GuardedAmpOptimWrapper, GuardedOptimWrapper
from retina_plugin.errors import UserError
from retina_plugin.models import TimmBackbone


def test_state_saved_in_another_layout_gives_the_same_step():
    def wrap(conv):
        return GuardedOptimWrapper(torch.optim.AdamW(conv.parameters(), 0.1, fused=True))

    plain, x = nn.Conv2d(4, 4, 3), torch.randn(2, 4, 8, 8)
    first = wrap(plain)
    first.update_params(plain(x).square().mean())
    fast = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    second = wrap(fast)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for conv, wrapper in ((plain, first), (fast, second)):
        wrapper.update_params(conv(x).square().mean())
    torch.testing.assert_close(fast.weight, plain.weight, rtol=0, atol=1e-3)


def test_an_overflow_that_never_ends_is_divergence():
    weight = nn.Parameter(torch.zeros(1))
    wrapper = GuardedAmpOptimWrapper(torch.optim.SGD([weight], 0.1), dtype='float16')
    for _ in range(MAX_OVERFLOWS):
        assert not wrapper.halted
        wrapper.update_params(weight.sqrt().sum())  # A loss of 0 with an infinite slope.
    assert wrapper.halted and weight == 0


def test_merged_groups_keep_each_tensors_settings():
    model = nn.Sequential(
        *(layer for _ in range(3) for layer in (nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1)))
    )
    cfg = dict(
        optimizer=dict(type='AdamW', lr=0.1, weight_decay=0.05),
        paramwise_cfg=dict(norm_decay_mult=0.0, custom_keys={'4': dict(lr_mult=0.5)}),
    )
    stock, ours = (
        build_optim_wrapper(model, {**cfg, 'constructor': name}).optimizer.param_groups
        for name in ('DefaultOptimWrapperConstructor', 'MergedGroupsConstructor')
    )

    def settings(groups):
        return {id(p): (g['lr'], g['weight_decay']) for g in groups for p in g['params']}

    assert settings(ours) == settings(stock) and len(ours) == 3


def test_a_transformers_earlier_blocks_learn_more_slowly():
    options = dict(embed_dim=8, num_heads=1, depth=4)
    backbone = TimmBackbone('vit_small_patch14_dinov2', options=options)
    cfg = dict(
        constructor='MergedGroupsConstructor',
        optimizer=dict(type='SGD', lr=8),
        paramwise_cfg=dict(custom_keys={'backbone.net': dict(lr_mult=0.5)}, decay_rate=0.5),
    )
    groups = build_optim_wrapper(nn.ModuleDict({'backbone': backbone}), cfg).optimizer.param_groups
    rates = {weight: group['lr'] for group in groups for weight in group['params']}
    parts = backbone.net.patch_embed, *backbone.net.blocks, backbone.net.norm, backbone.stem
    found = [{rates[each] for each in part.parameters()} for part in parts]
    assert found == [{0.25}, {0.5}, {1}, {2}, {4}, {4}, {8}]
    cfg['paramwise_cfg']['decay_rate'] = None
    with pytest.raises(UserError, match='decay_rate must be above 0'):
        build_optim_wrapper(backbone, cfg)


@pytest.mark.parametrize('library', ['mmdet', 'timm'])
def test_a_resnets_earlier_stages_learn_more_slowly(library):
    backbone = ResNet(18, base_channels=4) if library == 'mmdet' else TimmBackbone('resnet10t')
    cfg = dict(
        constructor='MergedGroupsConstructor',
        optimizer=dict(type='SGD', lr=16),
        paramwise_cfg=dict(decay_rate=0.5),
    )
    model = nn.ModuleDict({'backbone': backbone, 'head': nn.Linear(1, 1)})
    groups = build_optim_wrapper(model, cfg).optimizer.param_groups
    rates = {weight: group['lr'] for group in groups for weight in group['params']}
    net = getattr(backbone, 'net', backbone)
    parts = net.conv1, net.bn1, net.layer1, net.layer2, net.layer3, net.layer4, model.head
    found = [{rates[weight] for weight in part.parameters()} for part in parts]
    assert found == [{1}, {1}, {2}, {4}, {8}, {16}, {16}]
    with pytest.raises(UserError, match='decay_rate needs a ResNet'):
        build_optim_wrapper(model.head, cfg)


@pytest.mark.parametrize(
    'clip',
    [dict(max_norm=0.1), dict(max_norm=0.1, norm_type=1), dict(type='value', clip_value=0.1)],
)
def test_clipping_gives_stocks_step_and_logs_stocks_norm(clip):
    results = []
    for kind in (OptimWrapper, GuardedOptimWrapper):
        weight = nn.Parameter(torch.tensor([3.0, -4.0]))
        wrapper = kind(torch.optim.SGD([weight], 1.0), clip_grad=dict(clip))
        wrapper.message_hub = hub = MessageHub('own')
        wrapper.update_params(weight.square().sum())
        results.append((weight.tolist(), {k: v.current() for k, v in hub.log_scalars.items()}))
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ('card', 'capability', 'dtype'),
    [
        ('Tesla T4', (7, 5), 'float16'),
        ('Tesla V100-SXM2-16GB', (7, 0), 'float16'),
        ('NVIDIA A100', (8, 0), 'bfloat16'),
        ('NVIDIA GeForce GTX 1660', (7, 5), 'float32'),
        ('Quadro T1000', (7, 5), 'float32'),
        ('NVIDIA GeForce MX450', (7, 5), 'float32'),
        ('Tesla P100', (6, 0), 'float32'),
    ],
)
def test_each_card_gets_its_fast_type(card, capability, dtype):
    with mock.patch.multiple(
        torch.cuda,
        is_bf16_supported=lambda including_emulation: capability >= (8, 0),
        get_device_capability=lambda: capability,
        get_device_name=lambda: card,
    ):
        assert fastest_precision('cuda') == dtype


@pytest.mark.parametrize('amp', [False, True])
def test_where_that_is_float16_the_photo_recipe_scales_its_loss_and_skips_overflows(amp):
    cfg, model = load_config('retinanet_r18_fpn_focal_photo'), nn.Linear(40, 32)
    if amp:
        apply_amp(cfg)
    with mock.patch('retina_plugin.engine.optim.fastest_precision', return_value='float16'):
        wrapper = build_optim_wrapper(model, cfg.optim_wrapper)
    before, moved = model.weight.clone(), []
    for _ in range(3):  # A slope of 1.5 overflows until the scale is 2 ** 15.
        with wrapper.optim_context(model):
            output = model(torch.ones(1, 40))
        wrapper.update_params(1.5 * output.float().sum())
        moved.append(not torch.equal(model.weight, before))
    assert output.dtype == torch.float16 and moved == [False, True, True] and not wrapper.halted
    assert wrapper.optimizer.state[model.bias]['count'] == 2
