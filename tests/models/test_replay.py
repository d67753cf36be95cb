"""A recorded step against the plain one. A GPU's capture runs these same recordings."""

import copy

import numpy as np
import pytest
import torch
from helpers.detectors import narrow
from helpers.heads import assert_same
from mmdet.registry import MODELS
from mmengine.structures import InstanceData

from retina_plugin.benchmarking.synthetic import random_boxes, synthetic_batch
from retina_plugin.config.catalog import load_config
from retina_plugin.errors import UserError
from retina_plugin.models.fast.replay import Replay, _settings
from retina_plugin.ops.fast import recording
from retina_plugin.ops.fast.paths import gpu_path

SIZE = (64, 96)


@pytest.fixture(autouse=True)
def on_the_gpus_path():
    with gpu_path():
        yield


def pair(config='retinanet_r50_fpn_focal_fast', **replay):
    """A shallow model that replays, and a copy that does not."""
    model = load_config(config).model
    model.backbone.update(depth=18, base_channels=4, init_cfg=None, zero_init_residual=False)
    model.neck.update(in_channels=[4, 8, 16, 32], out_channels=32)
    model.bbox_head.update(in_channels=32, feat_channels=32, stacked_convs=1, num_classes=3)
    replayed = MODELS.build({**model, 'replay': {'pad_to': 1, **replay}}).train()
    plain = copy.deepcopy(replayed)
    plain.replay = None
    return replayed, plain


def batch(seed, size=SIZE, boxes=(3, 5)):
    data, draw = synthetic_batch(2, size, 0, 3), torch.Generator().manual_seed(seed)
    data['inputs'] = [torch.randint(256, (3, *size), generator=draw).byte() for _ in boxes]
    for sample, count in zip(data['data_samples'], boxes):
        labels = torch.randint(3, (count,), generator=draw)
        sample.gt_instances = InstanceData(bboxes=random_boxes(count, size, draw), labels=labels)
    if seed % 2:
        data['inputs'][1] = data['inputs'][1][:, :, :-32]
        data['data_samples'][0].ignored_instances = InstanceData(bboxes=random_boxes(2, size, draw))
    return data


def losses(model, data):
    return model.parse_losses(model(**model.data_preprocessor(data, True), mode='loss'))


def step(model, data, scale=1.0):
    """The logged values and the gradients. It also moves the weights."""
    total, logged = losses(model, copy.deepcopy(data))
    model.zero_grad()
    (scale * total + logged['loss_bbox']).backward()
    grads = [each.grad.clone() for each in model.parameters() if each.requires_grad]
    torch.optim.SGD(model.parameters(), 1e-3 / scale).step()
    return logged, grads, [*model.buffers()]


@pytest.mark.parametrize(
    ('config', 'aligned'),
    [
        ('retinanet_r50_fpn_focal_fast', None),
        ('retinanet_r18_fpn_focal_photo', None),
        ('retinanet_r18_fpn_focal_photo', 10),
    ],
)
def test_one_trace_gives_the_plain_step_on_other_batches(config, aligned):
    replayed, plain = pair(config)
    for model in (replayed, plain):
        model.bbox_head.assigner.aligned_topk = aligned
    for seed, boxes in enumerate([(3, 5), (1, 9), (16, 0), (0, 0), (4, 4)]):
        data = batch(seed, boxes=boxes)
        plain.load_state_dict(replayed.state_dict())  # Or rounding would grow from step to step.
        assert_same(step(replayed, data, 1.0 + seed), step(plain, data, 1.0 + seed))
    (recorded,) = replayed.replay.steps.values()
    names = [str(node.target) for node in recorded.graph.graph.nodes]
    assert any('convolution_backward' in name for name in names)
    assert not any(word in name for name in names for word in ('nonzero', 'local_scalar'))


def test_under_autocast_the_weights_are_cast_afresh():
    replayed, plain = pair()
    for seed in range(3):
        found = []
        for model in (replayed, plain):
            model.bbox_head.retina_cls.bias.data -= 2
            with torch.autocast('cpu', torch.bfloat16):
                total, _ = losses(model, batch(seed))
            found.append((total, torch.autograd.grad(total, model.bbox_head.retina_cls.bias)))
        torch.testing.assert_close(*found, rtol=0.02, atol=1e-3)
    assert len(replayed.replay.steps) == 1


def test_padding_leaves_few_shapes_and_adds_only_ignored_anchors():
    replayed, plain = pair(pad_to=128, max_graphs=1)
    for seed, size in enumerate([(64, 96), (96, 128), (128, 64), (160, 64), (160, 64)]):
        ours, theirs = (step(model, batch(seed, size))[0] for model in (replayed, plain))
        assert ours['anchors_ignored'] > theirs['anchors_ignored']
        assert ours['anchors_background'] == theirs['anchors_background']
    assert len(replayed.replay.steps) == 1


def test_a_changed_setting_and_two_passes_at_once_are_honoured():
    replayed, plain = pair()
    for seed in range(2):
        assert_same(step(replayed, batch(seed)), step(plain, batch(seed)))
    found = []
    for model in (replayed, plain):
        total = losses(model, batch(2))[0] + losses(model, batch(3))[0]
        found.append(torch.autograd.grad(total, model.bbox_head.retina_cls.weight))
    assert_same(*found)

    total = losses(replayed, batch(2))[0]
    total.backward(retain_graph=True)
    with pytest.raises(UserError, match='replay=None'):
        total.backward()
    for model in (replayed, plain):
        model.bbox_head.loss_cls.gamma = 0.5
    assert_same(step(replayed, batch(4)), step(plain, batch(4)))


def test_a_list_a_numpy_number_and_a_layers_class_are_settings_too():
    replayed, _ = pair()
    head, seen = replayed.bbox_head, []
    for change in (
        lambda: setattr(head.bbox_coder, 'stds', [1.0, 1.0, 1.0, 1.0]),
        lambda: head.bbox_coder.stds.__setitem__(0, 0.5),
        lambda: setattr(head.loss_cls, 'gamma', np.float32(1)),
        lambda: setattr(head.loss_cls, 'gamma', np.float32(3)),
        lambda: setattr(head.cls_convs[0], 'activate', torch.nn.SiLU(inplace=True)),
    ):
        change()
        assert _settings(replayed) not in seen
        seen.append(_settings(replayed))
        assert _settings(replayed) in seen


def test_a_patch_of_a_stock_class_runs_at_every_step(monkeypatch):
    (replayed, _), calls = pair(), []
    real = type(replayed.neck).forward
    monkeypatch.setattr(type(replayed.neck), 'forward', lambda *x: calls.append(1) or real(*x))
    for seed in range(2):
        step(replayed, batch(seed))
    assert len(calls) == 2 and not replayed.replay.steps


def test_checkpointed_layers_are_named_as_the_reason(log):
    replayed, _ = pair()
    replayed.backbone.layer3[0].with_cp = True
    assert replayed.replay.loss(replayed, None, []) is None
    assert 'steps aside, because with_cp' in log.text


def test_a_hook_runs_at_every_step(log):
    (replayed, _), calls = pair(), []
    replayed.neck.register_forward_hook(lambda *_: calls.append(1))
    for seed in range(3):
        step(replayed, batch(seed))
    assert len(calls) == 3 and log.text.count('Replaying the step steps aside') == 1


def test_a_wrong_replay_falls_back_with_one_line(monkeypatch, log):
    right = recording.Recording.backward
    monkeypatch.setattr(recording.Recording, 'backward', lambda *given: 1.1 * right(*given))
    replayed, plain = pair('retinanet_r18_fpn_focal_photo')
    for seed in range(4):
        assert_same(step(replayed, batch(seed)), step(plain, batch(seed)))
    assert log.text.count("its gradient is not the plain step's") == 1


def test_only_the_fast_config_replays():
    assert narrow('retinanet_r50_fpn_focal')[0].replay is None
    assert narrow('retinanet_r50_fpn_focal_fast')[0].replay.pad_to == 160
    with pytest.raises(UserError, match='replay.pad_to'):
        Replay(pad_to=0)


@pytest.mark.gpu
def test_cuda_graphs_give_the_plain_step():
    replayed, plain = (model.cuda() for model in pair())
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for seed, size in enumerate([SIZE, (96, 96)] * 3):
            data = batch(seed, size)
            torch.testing.assert_close(
                step(replayed, data), step(plain, data), rtol=1e-2, atol=1e-4
            )
    assert [type(each) for each in replayed.replay.steps.values()] == [recording.Capture] * 2
