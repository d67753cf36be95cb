"""The rows of speed.py that run in its own process. Each gives contenders that do the same job."""

import torch
from mmdet.registry import MODELS, TASK_UTILS
from mmengine.structures import InstanceData

from retina_plugin.benchmarking import steps
from retina_plugin.benchmarking.costs import untrained
from retina_plugin.benchmarking.synthetic import head_inputs, level_sizes, synthetic_batch
from retina_plugin.config.catalog import load_config

CONFIGS = {
    'stock': 'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py',
    'ours': 'retinanet_r50_fpn_focal',
}
CLASSES = 80
BOXES = 7


def step(size, images, device, precision, with_compiled=False):
    """The forward pass, the backward pass and AdamW."""
    batch = synthetic_batch(images, size, BOXES, CLASSES)
    wrapper = load_config(CONFIGS['ours']).optim_wrapper
    configs = {name: load_config(config) for name, config in CONFIGS.items()}
    if with_compiled:
        configs['ours, compiled'] = load_config('retinanet_r50_fpn_focal_fast')
        configs['ours, compiled'].model.compile_convs = True
    contenders = {}
    for name, cfg in configs.items():
        torch.manual_seed(0)
        model = untrained(cfg).to(device)
        contenders[name] = steps.mmdet_step(model, wrapper, batch, precision, name != 'stock')
    peer = steps.torchvision_detector(size)
    contenders['torchvision'] = steps.torchvision_step(peer, batch, device, precision)
    return contenders


def loss(size, device):
    """Targets and loss for one image, forward and backward."""
    logits, deltas, instances, metas = head_inputs(size, 1, BOXES, CLASSES, device)

    def work_of(config):
        head = MODELS.build(load_config(config).model).bbox_head.to(device)

        def work():
            losses = head.loss_by_feat(logits, deltas, instances, metas)
            total = sum(losses['loss_cls']) + sum(losses['loss_bbox'])
            torch.autograd.grad(total, logits + deltas)
            return total

        return work

    contenders = {name: work_of(config) for name, config in CONFIGS.items()}
    torch.testing.assert_close(contenders['ours'](), contenders['stock'](), rtol=1e-4, atol=0)
    return contenders


def assigner(size, device, boxes, with_stock=True):
    """Matching one image's anchors with its boxes."""
    truth = synthetic_batch(1, size, boxes, CLASSES)['data_samples'][0].gt_instances.to(device)
    models = {name: load_config(config).model for name, config in CONFIGS.items()}
    generator = TASK_UTILS.build(models['stock'].bbox_head.anchor_generator)
    priors = InstanceData(priors=torch.cat(generator.grid_priors(level_sizes(size), device=device)))
    stock = TASK_UTILS.build(models['stock'].train_cfg.assigner)
    ours = TASK_UTILS.build(models['ours'].train_cfg.assigner)
    if not with_stock:
        return {'ours': lambda: ours.assign(priors, truth)}
    assert torch.equal(ours.assign(priors, truth).gt_inds, stock.assign(priors, truth).gt_inds)
    return {
        'stock': lambda: stock.assign(priors, truth),
        'ours': lambda: ours.assign(priors, truth),
    }
