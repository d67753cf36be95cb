"""What the detectors decide from the device: the memory layout, and whether to compile."""

import pytest
import torch
import torch.nn.functional as F
from helpers.detectors import narrow, outcome
from helpers.heads import assert_same
from torch import nn

from retina_plugin.config.catalog import load_config
from retina_plugin.models.fast import detector, layout
from retina_plugin.ops.fast.paths import gpu_path

MAIN = 'retinanet_r50_fpn_focal'
FAST = 'retinanet_r50_fpn_focal_fast'


class PoolsByFunction(nn.Module):
    def forward(self, x):
        return F.avg_pool2d(x, 3, 2, 1)


def layouts_in_training(model):
    """Whether the weights are channels-last, and the pooling layer's input, given such images."""
    inputs = []
    model.backbone.maxpool.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    model.extract_feat(torch.zeros(1, 3, 64, 64).contiguous(memory_format=torch.channels_last))
    return model.neck.fpn_convs[0].conv.weight.stride(1) == 1, inputs[0].stride(1) == 1


@pytest.mark.parametrize('setting', [None, True])
@pytest.mark.parametrize(
    ('pool', 'is_safe'),
    [
        (nn.AvgPool2d(2), True),
        (nn.AvgPool2d(3, 2, 1), False),
        (nn.AvgPool2d(3, 2, (0, 1)), False),
        (PoolsByFunction(), False),
    ],
)
def test_padded_average_pooling_keeps_a_gpu_out_of_channels_last(pool, is_safe, setting, log):
    model, _ = narrow(MAIN, {'model.channels_last': setting})
    model.backbone.maxpool = pool
    with gpu_path():
        assert layouts_in_training(model.to('cpu')) == (is_safe, is_safe)
    assert ('average pooling' in log.text) != is_safe


def test_a_cpu_pools_rightly_in_channels_last():
    model, _ = narrow(MAIN, {'model.channels_last': True})
    model.backbone.maxpool = nn.AvgPool2d(3, 2, 1)
    assert layouts_in_training(model.to('cpu')) == (True, True)


@pytest.mark.parametrize('setting', [None, True])
def test_apples_gpu_is_never_channels_last(setting, monkeypatch):
    model, _ = narrow(MAIN, {'model.channels_last': setting})
    monkeypatch.setattr(
        detector,
        'channels_last_faults',
        lambda model, _: layout.channels_last_faults(model, torch.device('mps')),
    )
    with gpu_path():
        assert layouts_in_training(model.to('cpu')) == (False, False)
        with torch.no_grad():
            assert layouts_in_training(model) == (False, False)


def test_the_fast_config_is_the_main_one_but_for_compiling():
    fast = load_config(FAST)
    main = load_config(MAIN)
    fast.model.type = main.model.type
    assert fast.to_dict() == main.to_dict()


@pytest.mark.parametrize('asked', [{}, {'model.compile_convs': True}])
def test_the_network_is_compiled_only_if_asked(asked, monkeypatch):
    compiled = []

    def network(model, images):
        compiled.append(step)
        return model.bbox_head(model.extract_feat(images))

    monkeypatch.setattr(detector, '_compiled_network', lambda backend: network)
    model, _ = narrow(FAST, asked)
    for step in range(3):  # noqa: B007
        outcome(model.train(), size=(64, 64))
    assert compiled == ([0, 1, 2] if asked else [])


def test_a_config_with_replay_trains_with_the_plain_step(log):
    old, _ = narrow(FAST, {'model.replay': dict(pad_to=160, max_graphs=8)})
    main, _ = narrow(MAIN)
    with gpu_path():
        assert_same(outcome(old.train(), size=(64, 96)), outcome(main.train(), size=(64, 96)))
    assert 'model.replay has no effect' in log.text
