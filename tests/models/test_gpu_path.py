"""What a GPU would run, checked without one, and on one where there is one."""

import pytest
import torch
from helpers.heads import assert_same, features, make_head, outcome, samples, total
from mmdet.registry import MODELS
from mmengine.structures import InstanceData
from operations import forward_and_backward
from torch.overrides import TorchFunctionMode

from retina_plugin.benchmarking.operations import operations_of
from retina_plugin.config.catalog import load_config
from retina_plugin.models.fast import detector
from retina_plugin.ops.fast.focal_sum import has_kernel

ADAPTIVE = dict(type='IgnoreStateAssigner', adaptive_topk=9, ignore_iof_thr=0.5)


class NoHostData(TorchFunctionMode):
    """Fails where host values would be copied to the device, which makes a GPU wait."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.is_meta:
            assert function.__name__ not in ('tensor', 'as_tensor', 'new_tensor'), function
            assert function.__name__ != 'to' or args[0].is_meta, 'a copy from the host'
        return result


def batch_on(device, size=(160, 224)):
    batch = samples(size=size)
    batch[0].ignored_instances = InstanceData(bboxes=torch.tensor([[100.0, 20, 200, 120]]))
    batch[0].gt_instances.scores = torch.rand(3, generator=torch.Generator().manual_seed(0))
    batch[1].gt_instances = batch[1].gt_instances[:0]
    x = [level.detach().to(device).requires_grad_() for level in features(2, size)]
    return x, [s.to(device) for s in batch]


@pytest.mark.parametrize(
    'settings',
    [
        dict(label_smoothing=0.1, soft_target='anchor_iou'),
        dict(soft_target='iou', reg_decoded_bbox=True, loss_bbox=dict(type='GIoULoss')),
        dict(ignore_background_above=0.25),
        dict(train_cfg=dict(assigner=ADAPTIVE), norm_cfg=dict(type='GN', num_groups=2)),
        dict(train_cfg=dict(assigner={**ADAPTIVE, 'aligned_topk': 10}), soft_target='iou'),
    ],
)
def test_targets_and_loss_never_wait_for_the_device(settings):
    # A meta tensor has no values, so item(), nonzero(), masks and branches on one all raise.
    head = make_head(**settings).to('meta')
    head.loss(*batch_on('meta'))
    another_shape = batch_on('meta', (128, 256))
    with NoHostData():
        total(head.loss(*another_shape)).backward()
    assert all(weights.grad is not None for weights in head.parameters())


@pytest.mark.parametrize(
    ('config', 'images', 'size', 'most'),
    [
        ('retinanet_r50_fpn_focal', 2, (800, 1344), 500),
        ('retinanet_r18_fpn_focal_photo', 16, (320, 320), 650),
    ],
)
def test_a_small_batch_launches_few_operations(config, images, size, most):
    pytest.importorskip('triton')
    model = MODELS.build(load_config(config).model).to('meta').train()
    few, many = (operations_of(forward_and_backward(model, n, size)) for n in (images, 4))
    assert few['focal_pass'] == 2 and few['convolution_backward'] > 50
    assert few.total() <= most and many.total() == few.total()


@pytest.mark.parametrize(
    ('packed_levels', 'images', 'calls'), [(None, 2, 1), (None, 8, 5), (True, 8, 1), (False, 2, 5)]
)
def test_levels_are_packed_only_for_a_small_batch(packed_levels, images, calls):
    pytest.importorskip('triton')
    cfg = load_config('retinanet_r50_fpn_focal').model
    cfg.bbox_head.packed_levels = packed_levels
    model = MODELS.build(cfg).to('meta').train()
    counts = operations_of(forward_and_backward(model, images, (800, 1344)))
    backbone_and_neck_convs = 53 + 8
    assert counts['convolution'] == backbone_and_neck_convs + 10 * calls


def test_that_check_catches_stock():
    head = make_head(
        train_cfg=dict(assigner=dict(type='MaxIoUAssigner', pos_iou_thr=0.5, neg_iou_thr=0.4))
    )
    with pytest.raises((NotImplementedError, RuntimeError)):
        head.to('meta').loss(*batch_on('meta'))


@pytest.mark.gpu
def test_cuda_gives_the_cpus_results_with_no_sync():
    x, batch = batch_on('cpu')
    expected = outcome(make_head(), batch, x)
    head, (x, batch) = make_head().cuda(), batch_on('cuda')
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        outcome(head, batch, x)
        torch.cuda.set_sync_debug_mode('error')
        try:
            losses, grads = outcome(head, batch, x)
        finally:
            torch.cuda.set_sync_debug_mode('default')
    assert_same(({k: v.cpu() for k, v in losses.items()}, [g.cpu() for g in grads]), expected)


def test_inductor_compiles_once_for_all_sizes():
    net = torch.nn.Module()
    net.extract_feat, net.bbox_head = torch.nn.Conv2d(3, 8, 3, 2, 1), torch.nn.Conv2d(8, 8, 3, 1, 1)
    net.to(memory_format=torch.channels_last)
    counters = torch._dynamo.utils.counters['stats']
    before = counters['unique_graphs']
    for shape in [(2, 3, 32, 64), (2, 3, 96, 64), (3, 3, 64, 128)]:
        x = torch.randn(shape).contiguous(memory_format=torch.channels_last)
        torch._dynamo.maybe_mark_dynamic(x, [0, 2, 3])
        outputs = detector._compiled_network('inductor')(net, x), net.bbox_head(net.extract_feat(x))
        assert_same(
            *(torch.autograd.grad(out.square().mean(), [*net.parameters()]) for out in outputs)
        )
    assert counters['unique_graphs'] - before == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason='the launch would succeed')
def test_a_failed_launch_falls_back_with_a_warning():
    pytest.importorskip('triton')
    with pytest.warns(UserWarning, match='plain torch is used'):
        assert not has_kernel(torch.device('cuda'))
