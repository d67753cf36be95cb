"""The work that speed.py times. Each case gives named contenders that do the same job."""

import copy
from unittest import mock

import torch
import torchvision.models.detection.retinanet as tv
from mmengine.structures import InstanceData
from torchvision.models.detection.image_list import ImageList

from retina_plugin.benchmarking import steps
from retina_plugin.benchmarking.synthetic import head_inputs, level_sizes, synthetic_batch
from retina_plugin.compat.safe_load import load_checkpoint
from retina_plugin.config.catalog import load_config
from retina_plugin.modelfile.file import load_model
from retina_plugin.runtime.images.raster import open_raster

from mmdet.registry import MODELS, TASK_UTILS  # isort: skip

DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'
CONFIGS = {
    'stock': 'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py',
    'ours': 'retinanet_r50_fpn_focal',
    'ours, fast config': 'retinanet_r50_fpn_focal_fast',
}
IMAGENET = 'hf://timm/resnet50.a1_in1k'


def detector(name, changes=None):
    cfg = load_config(CONFIGS[name])
    cfg.merge_from_dict({'model.backbone.init_cfg.checkpoint': IMAGENET, **(changes or {})})
    return MODELS.build(cfg.model).to(DEVICE)


def loss_and_grads(head, inputs):
    losses = head.loss_by_feat(*inputs)
    total = sum(losses['loss_cls']) + sum(losses['loss_bbox'])
    return total, torch.autograd.grad(total, inputs[0] + inputs[1])


def loss(size, images=2, boxes=7, classes=80, peers=True):
    inputs = logits, deltas, instances, _ = head_inputs(size, images, boxes, classes, DEVICE)
    stock, ours = (
        detector(name, {'model.bbox_head.num_classes': classes}).bbox_head
        for name in ('stock', 'ours')
    )
    contenders = {
        'stock': lambda: loss_and_grads(stock, inputs)[0],
        'ours': lambda: loss_and_grads(ours, inputs)[0],
    }
    torch.testing.assert_close(*(work() for work in contenders.values()), rtol=1e-4, atol=0)
    if not peers:
        return contenders
    model = steps.torchvision_detector(size, classes).to(DEVICE)
    canvas = ImageList(torch.empty(images, 0, *size, device=DEVICE), [size] * images)
    targets = [dict(boxes=each.bboxes, labels=each.labels) for each in instances]

    def rows(maps, width):
        return torch.cat([m.permute(0, 2, 3, 1).reshape(images, -1, width) for m in maps], dim=1)

    def torchvision_loss(focal):
        outputs = dict(cls_logits=rows(logits, classes), bbox_regression=rows(deltas, 4))
        with mock.patch.object(tv, 'sigmoid_focal_loss', focal):
            losses = model.compute_loss(targets, outputs, model.anchor_generator(canvas, logits))
        torch.autograd.grad(sum(losses.values()), logits + deltas)

    eager, compiled = tv.sigmoid_focal_loss, torch.compile(tv.sigmoid_focal_loss, dynamic=True)
    torchvision_loss(compiled)
    return {
        **contenders,
        'torchvision': lambda: torchvision_loss(eager),
        'torchvision, compiled': lambda: torchvision_loss(compiled),
        'copy of the logits': lambda: [level.detach().clone() for level in logits],
    }


def assigner(size, boxes, with_stock=True):
    truth = synthetic_batch(1, size, boxes, 80)['data_samples'][0].gt_instances.to(DEVICE)
    cfgs = {name: load_config(CONFIGS[name]).model for name in ('stock', 'ours')}
    generator = TASK_UTILS.build(cfgs['stock'].bbox_head.anchor_generator)
    priors = InstanceData(priors=torch.cat(generator.grid_priors(level_sizes(size), device=DEVICE)))
    stock, ours = (TASK_UTILS.build(cfg.train_cfg.assigner) for cfg in cfgs.values())
    if not with_stock:
        return {'ours': lambda: ours.assign(priors, truth)}
    mine, theirs = ours.assign(priors, truth), stock.assign(priors, truth)
    for field in ('gt_inds', 'labels', 'max_overlaps'):
        assert torch.equal(getattr(mine, field), getattr(theirs, field)), field
    return {
        'stock': lambda: stock.assign(priors, truth),
        'ours': lambda: ours.assign(priors, truth),
    }


def step(size, amp, images=2, boxes=7, peers=True):
    """With `peers`, also torchvision, and the other settings that may pay on this device."""
    batch = synthetic_batch(images, size, boxes, 80)
    precision = ('float16' if DEVICE == 'cuda' else 'bfloat16') if amp else 'float32'

    def mmdet_step(name, changes=None):
        model = detector(name, changes)
        torch.manual_seed(0)
        model.init_weights()
        wrapper = load_config(CONFIGS['ours']).optim_wrapper
        return steps.mmdet_step(model, wrapper, batch, precision, name != 'stock')

    # On a CPU the fast config adds only mixed precision, which `amp` settles for all.
    names = CONFIGS if DEVICE == 'cuda' else ('stock', 'ours')
    contenders = {name: mmdet_step(name) for name in names}
    if not peers:
        return contenders
    last = {'model.type': 'ChannelsLastRetinaNet', 'model.channels_last': True}
    if DEVICE == 'cpu':
        sampled = {'model.bbox_head.sampled_backward': 64}
        contenders['ours, sampled_backward=64'] = mmdet_step('ours', sampled)
        contenders['ours, channels-last'] = mmdet_step('ours', last)
    else:
        contenders['stock, channels-last'] = mmdet_step('stock', last)
    model = steps.torchvision_detector(size)
    model.backbone.body.load_state_dict(load_checkpoint(IMAGENET))
    torchvision_step = steps.torchvision_step(model, batch, DEVICE, precision)
    return {**contenders, 'torchvision, channels-last': torchvision_step}


def inference(size, checkpoint, image, crowded):
    """A trained R50, widened to 80 classes that never fire, on a picture at its trained scale.

    The picture lies once on a plain canvas or, if `crowded`, is repeated to fill it.
    """
    trained = load_model(checkpoint)
    weights, extra = dict(trained.state_dict), 80 - len(trained.classes)
    for name, fill in (('weight', 0.0), ('bias', -10.0)):
        rows = weights[f'bbox_head.retina_cls.{name}'].unflatten(0, (9, -1))
        added = rows.new_full((9, extra, *rows.shape[2:]), fill)
        weights[f'bbox_head.retina_cls.{name}'] = torch.cat([rows, added], dim=1).flatten(0, 1)

    pixels = torch.from_numpy(open_raster(image).read(bgr=True)[0]).permute(2, 0, 1)
    longer = max(trained.config['test_pipeline'][1]['scale'])
    pixels = torch.nn.functional.interpolate(
        pixels[None].float(), scale_factor=longer / max(pixels.shape), mode='area'
    )[0]
    _, height, width = pixels.shape
    canvas = pixels.repeat(1, -(-size[0] // height), -(-size[1] // width))[:, : size[0], : size[1]]
    if not crowded:
        canvas[:, height:] = canvas[:, :, width:] = (
            pixels.flatten(1).median(1).values[:, None, None]
        )
    batch = {**synthetic_batch(1, size, 0, 80), 'inputs': [canvas.byte()]}

    def predictor(name):
        model = detector(name).eval()
        model.load_state_dict(weights)
        return torch.no_grad()(lambda: model.test_step(copy.deepcopy(batch))[0].pred_instances)

    contenders = {name: predictor(name) for name in ('stock', 'ours')}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        theirs, mine = (work() for work in contenders.values())
    # Scores that tie to rounding may swap places, so pair the boxes up before comparing.
    nearest = torch.cdist(theirs.bboxes.double(), mine.bboxes.double()).argmin(dim=1)
    assert len(mine) == len(theirs) > 0 and torch.equal(mine.labels[nearest], theirs.labels)
    torch.testing.assert_close(mine.bboxes[nearest], theirs.bboxes, rtol=0, atol=0.01)
    torch.testing.assert_close(mine.scores[nearest], theirs.scores, rtol=0, atol=1e-4)
    print(f'{len(mine)} equal detections, {int((mine.scores > 0.5).sum())} of them above 0.5')

    # Untrained, so it has no boxes to decode.
    model = steps.torchvision_detector(size).eval().to(DEVICE, memory_format=torch.channels_last)
    model.backbone.body.load_state_dict(load_checkpoint(IMAGENET))
    untrained = torch.no_grad()(lambda: model([canvas.to(DEVICE) / 255]))
    return {**contenders, 'torchvision, untrained': untrained}
