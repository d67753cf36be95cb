"""Count the operations of a forward and backward pass, beside stock MMDetection and torchvision.

Ours runs on the `meta` device, which takes a GPU's path and computes nothing. The peers read values
back as they go, so they run on the CPU, on small images. Their counts don't depend on the size.
"""

import argparse
from functools import partial

import torch
from mmdet.registry import MODELS
from mmengine.registry import init_default_scope
from speed_cases import BOXES, CLASSES, CONFIGS

from retina_plugin.benchmarking.operations import operations_of
from retina_plugin.benchmarking.steps import torchvision_detector
from retina_plugin.benchmarking.synthetic import synthetic_batch
from retina_plugin.config.catalog import load_config

SMALL = (96, 128)


def forward_and_backward(model, images, size, boxes=BOXES):
    """A detector's training pass on its device, from a batch that is already there."""
    device = next(model.parameters()).device
    samples = synthetic_batch(images, size, boxes, model.bbox_head.num_classes)['data_samples']
    samples = [sample.to(device) for sample in samples]
    pixels = torch.zeros(images, 3, *size, device=device)

    def work():
        model.zero_grad()
        total, _ = model.parse_losses(model(pixels, samples, mode='loss'))
        total.backward()

    return work


def mmdet_pass(config, device, size, images):
    model = MODELS.build(load_config(config).model).to(device).train()
    return forward_and_backward(model, images, size)


def torchvision_pass(images):
    model = torchvision_detector(SMALL).train()
    targets = [
        dict(boxes=sample.gt_instances.bboxes, labels=sample.gt_instances.labels)
        for sample in synthetic_batch(images, SMALL, BOXES, CLASSES)['data_samples']
    ]
    pixels = list(torch.zeros(images, 3, *SMALL))

    def work():
        model.zero_grad()
        sum(model(pixels, targets).values()).backward()

    return work


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--batch-sizes', type=int, nargs='+', default=[2, 16])
    batch_sizes = parser.parse_args().batch_sizes
    init_default_scope('mmdet')
    passes = {
        'ours': partial(mmdet_pass, CONFIGS['ours'], 'meta', (800, 1344)),
        'stock': partial(mmdet_pass, CONFIGS['stock'], 'cpu', SMALL),
        'torchvision': torchvision_pass,
    }
    print('| model |', ' | '.join(f'{images} images' for images in batch_sizes), '|')
    print('|---' * (1 + len(batch_sizes)) + '|')
    for name, pass_for in passes.items():
        counts = [operations_of(pass_for(images)).total() for images in batch_sizes]
        print(f'| {name} |', ' | '.join(f'{count:,}' for count in counts), '|')


if __name__ == '__main__':
    main()
